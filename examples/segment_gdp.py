"""Split fifty years of US quarterly GDP growth into calm and turbulent regimes.

The series is the Federal Reserve Bank of St. Louis's, as statsmodels ships it.
"""

import itertools

import numpy as np
from statsmodels.datasets import macrodata

import torchem as te

table = macrodata.load().data
growth, years = 100 * np.diff(np.log(table.realgdp)), table.year[1:].astype(int)

hmm = te.HMM(te.Normal(), 2)
fit = te.em(hmm, growth, seed=0)
baseline = te.em(te.GaussianMixture(2, 1), growth, seed=0)
print(f"Log-likelihood: {fit.log_likelihood:.1f} (a mixture: {baseline.log_likelihood:.1f})")

scales = hmm.emissions.covariance.flatten().sqrt()
for state, run in itertools.groupby(zip(hmm.viterbi(growth).tolist(), years), lambda pair: pair[0]):
    span = [year for _, year in run]
    name = "calm" if state == scales.argmin() else "turbulent"
    print(f"{span[0]} to {span[-1]}: {name}, standard deviation {scales[state]:.2f}% a quarter")
print(f"Next quarter: {hmm.forecast(growth).expectation().item():.2f}% growth expected")
