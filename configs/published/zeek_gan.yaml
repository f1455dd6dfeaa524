# For `redoubt augment`: the paper's protocol, which scores synthetic rows and so leaks, beside the honest one.
protocol: published
