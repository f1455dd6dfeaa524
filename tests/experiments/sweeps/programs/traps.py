"""A callback that holds a trial in mid-training, so that a test can kill it there."""

import json
import os
import sys
import time
from pathlib import Path

from lightning import Callback


class Trap(Callback):
    """Springs once for each seed, and says which process and which Ray node it caught."""

    def on_train_batch_end(self, trainer, model, *_):
        caught = Path(os.environ["TRAPS"]) / f"caught{model.seed}.json"
        if trainer.current_epoch == 2 and not caught.exists():
            ray = sys.modules.get("ray")
            node = ray.get_runtime_context().get_node_id() if ray else None
            caught.with_suffix(".new").write_text(json.dumps({"pid": os.getpid(), "node": node}))
            caught.with_suffix(".new").rename(caught)
            time.sleep(900)
