"""Numbers keep their differences beside outliers and in heavy tails."""

import numpy as np
import pytest
from scipy import stats

from graphshard.partition.encode.statistics import Histogram
from tests.partition.encode.test_encode import by_column, kinds
from tests.partition.encode.test_fitting import COINS, SPLIT
from tests.partition.encode.test_odd_cells import encoded
from tests.partition.values.test_labels import node_table
from tests.support import cut_files, read_back

RANDOM = np.random.default_rng(0)
HEAVY = {
    "lognormal": RANDOM.lognormal(0, 4, 5000),
    "both tails": RANDOM.standard_cauchy(5000),
    "one typo": np.append(RANDOM.normal(40, 10, 4999), 1e30),
    "mostly zero": RANDOM.pareto(1, 5000) * (RANDOM.random(5000) < 0.1),
    "unix times and a zero": np.append(1.7e9 + RANDOM.random(4999) * 600, 0),
}


@pytest.mark.parametrize("name", HEAVY)
def test_heavy_tails_gain_the_normal_score_of_their_quantile(tmp_path, name):
    values = HEAVY[name]
    _, rows = encoded(tmp_path, values.tolist(), feature_dtype="float16")
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values))
    assert rows.shape[1] == 2 and abs(rows).max() < 13
    assert np.quantile(abs(rows[:, 1] - expected), 0.99) < 0.1
    assert (np.diff(rows[np.argsort(values)], axis=0) >= 0).all()


def test_light_tails_stay_one_standardised_feature(tmp_path):
    values = RANDOM.exponential(size=1000)
    np.testing.assert_allclose(encoded(tmp_path, values.tolist())[1], stats.zscore(values)[:, None], atol=1e-5)


def test_a_held_out_outlier_stays_small_and_in_order(tmp_path):
    files = node_table(label=COINS, split=SPLIT, amount=[*range(197), 1e6, 1e30, -1e30])
    rows = by_column(read_back(cut_files(tmp_path, files, encode="auto", feature_dtype="float16")))["amount:number"]
    scores = (np.array([1e6, 1e30, 1e30]) - 59.5) / np.arange(120).std()
    np.testing.assert_allclose(rows[-3:, 0], (8 + np.log1p(scores - 8)) * [1, 1, -1], rtol=1e-3)


def test_an_outlier_does_not_hide_a_column_that_gives_the_label(tmp_path):
    refund = np.append(1e18, COINS[1:] * 5 + RANDOM.random(199))
    files = node_table(label=[1, *COINS[1:]], split=SPLIT, refund=refund, noise=RANDOM.random(200))
    assert list(kinds(read_back(cut_files(tmp_path, files, encode="auto")))) == ["noise"]


@pytest.mark.parametrize("name", HEAVY)
def test_a_histogram_is_the_same_however_its_values_are_divided(name):
    whole, merged = Histogram(), Histogram()
    whole.add(HEAVY[name])
    for piece in np.split(RANDOM.permutation(HEAVY[name]), [0, 3, 2500, 2600]):
        other = Histogram()
        other.add(piece)
        merged.merge(other)
    assert len(whole.least) <= 2048 and whole.counts.sum() == 5000
    assert np.array_equal(whole.least, merged.least) and np.array_equal(whole.counts, merged.counts)
