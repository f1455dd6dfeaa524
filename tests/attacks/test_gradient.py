import pytest
import torch

from attacks.gradient import FGSM, PGD
from attacks.judge import judge, run
from attacks.scores import scores
from attacks.threat import Threat
from datamodules.batches import take


def test_fgsm_takes_the_closed_form_step_on_a_linear_model():
    weights, origin = torch.tensor([[1.0, -2.0, 0.5], [0.0, 0.0, 1.0]]), torch.zeros(1, 3)
    rows = FGSM().search(
        lambda x: x @ weights.T, Threat(0.1).around(origin), torch.tensor([1]), "benign", torch.Generator()
    )
    assert rows[0].tolist() == pytest.approx([0.1, -0.1, -0.1])


def test_pgd_fools_the_model_within_its_budget_and_its_own_features(standard, cloud):
    test = cloud.parts["test"]
    rows = take(test, test.labels > 0)
    verdict = run(PGD(), standard, Threat(0.5, cloud.space), rows)
    change = verdict.rows - rows.features
    assert change.abs().max() <= 0.5 + 1e-5
    assert not change[:, ~cloud.space.can_rise].any()
    assert (verdict.predictions != rows.labels).sum() > (
        standard(rows.features).argmax(1) != rows.labels
    ).sum() + 10


def test_the_judge_refuses_rows_over_budget():
    def model(x):
        return torch.cat([x, -x], 1)

    origin, proposed = torch.full((2, 1), -0.05), torch.tensor([[0.04], [0.06]])
    assert judge(model, Threat(0.1).around(origin), torch.ones(2).long(), proposed).predictions.tolist() == [
        0,
        1,
    ]


def test_scores_are_macro_over_the_classes_that_have_rows():
    found = scores(torch.tensor([0, 0, 0, 2, 1, 0]), torch.tensor([0, 0, 0, 0, 1, 1]), ["Benign", "A", "B"])
    assert (found["accuracy"], found["fnr"], found["fpr"]) == (0.625, 0.5, 0.25)
    assert found["f1"] == pytest.approx((0.75 + 2 / 3) / 2)
