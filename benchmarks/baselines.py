"""Strong models without a GNN, on the public graphs: pandas, scipy and scikit-learn. Each returns its test score."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from benchmarks.common import DATA

DAY = 86_400
RATINGS = DATA / "movielens_small/edges_user__rates__movie.csv.gz"


class Events:
    """Events that each have a key, a time and a value, and figures over a key's events before a time."""

    def __init__(self, keys, times, values=None):
        order = np.lexsort((times, keys))
        self._keys = np.asarray(keys)[order]
        self._times = np.asarray(times, float)[order]
        self._values = np.zeros(len(order)) if values is None else np.asarray(values, float)[order]
        self._moments = np.unique(self._times)
        self._codes = self._code(self._keys, self._times)

    def _code(self, keys, times):
        return np.asarray(keys) * (len(self._moments) + 1) + np.searchsorted(self._moments, times)

    def _position(self, keys, times):
        return np.searchsorted(self._codes, self._code(keys, times))

    def activity(self, keys, times, days):
        """Columns: the age of the first and the last event, and the events and active days in each window."""
        first = self._position(keys, np.full(len(times), -np.inf))
        end = self._position(keys, times)
        starts_day = (np.diff(self._times // DAY, prepend=-1) != 0) | (np.diff(self._keys, prepend=-1) != 0)
        active_days = np.concatenate([[0], starts_day.cumsum()])
        columns = [np.where(end > first, times - self._times.take(at, mode="clip"), np.nan) for at in (first, end - 1)]
        for window in (*days, np.inf):
            start = self._position(keys, times - window * DAY)
            columns += [end - start, active_days[end] - active_days[start]]
        return columns

    def means(self, keys, times):
        """Columns: the mean value and the share below zero, over the last 1, the last 5 and all events."""
        first = self._position(keys, np.full(len(times), -np.inf))
        end = self._position(keys, times)
        columns = []
        for values in (self._values, self._values < 0):
            sums = np.concatenate([[0], values.cumsum()])
            for latest in (1, 5, len(values)):
                start = np.maximum(first, end - latest)
                columns.append((sums[end] - sums[start]) / np.where(end > start, end - start, np.nan))
        return columns


def tree_scores(columns, labels, is_train, is_test):
    """The test rows' labels, and their scores from boosted trees."""
    table = np.column_stack([column for column in columns if np.isfinite(column).any()])
    trees = HistGradientBoostingClassifier(learning_rate=0.05, max_depth=4, early_stopping=False, random_state=0)
    trees.fit(table[is_train], labels[is_train])
    return labels[is_test], trees.predict_proba(table[is_test])[:, 1]


def by_time(count):
    """Which of `count` rows in time order are the first 70%, and which the last 15%."""
    position = np.arange(count)
    return position < 0.7 * count, position >= 0.85 * count


def both_ends(edges, src, dst, values=None):
    """For pairs of nodes: the events that each end sent and received, and those between the two, with their keys."""
    senders = edges.src.to_numpy()
    receivers = edges.dst.to_numpy()
    size = max(senders.max(), receivers.max()) + 1
    sent = Events(senders, edges.time, values)
    received = Events(receivers, edges.time, values)
    between = Events(senders * size + receivers, edges.time, values)
    pairs = [(between, src * size + dst), (between, dst * size + src)]
    return [(sent, src), (sent, dst), (received, src), (received, dst), *pairs]


def bitcoin_otc():
    edges = pd.read_csv(DATA / "bitcoin_otc/edges.csv.gz").rename(columns={"timestamp": "time"})
    times = edges.time.to_numpy()
    columns = []
    for events, keys in both_ends(edges, edges.src.to_numpy(), edges.dst.to_numpy(), edges.rating):
        columns += events.activity(keys, times, ()) + events.means(keys, times)
    return metrics.roc_auc_score(*tree_scores(columns, edges.rating.to_numpy() < 0, *by_time(len(edges))))


def college_msg():
    """Each message stands against one with a random recipient."""
    edges = pd.read_csv(DATA / "college_msg/edges.csv.gz")
    others = np.random.default_rng(0).choice(np.union1d(edges.src, edges.dst), len(edges))
    times = np.tile(edges.time, 2)
    columns = []
    for events, keys in both_ends(edges, np.tile(edges.src, 2), np.concatenate([edges.dst, others])):
        columns += events.activity(keys, times, (1, 7, 30))
    is_real = np.repeat([True, False], len(edges))
    is_train, is_test = np.tile(by_time(len(edges)), 2)
    return metrics.average_precision_score(*tree_scores(columns, is_real, is_train, is_test))


def churn():
    ratings = pd.read_csv(RATINGS)
    labels = pd.read_csv(DATA / "movielens_small/labels_churn.csv.gz")
    columns = Events(ratings.src, ratings.timestamp).activity(labels.id, labels.time.to_numpy(), (7, 30, 90, 365))
    split = labels.split.to_numpy()
    return metrics.roc_auc_score(*tree_scores(columns, labels.label.to_numpy(), split == "train", split == "test"))


def recommendations(penalty=300, top=10):
    """Ridge regression from a user's movies to each movie. Returns the recall of each user's last tenth."""
    ratings = pd.read_csv(RATINGS).sort_values("timestamp", kind="stable")
    of_user = ratings.groupby("src")
    progress = of_user.cumcount() / of_user.dst.transform("count")
    user = ratings.src.astype("category").cat.codes
    movie = ratings.dst.astype("category").cat.codes
    period = np.zeros((user.max() + 1, movie.max() + 1), np.int8)  # 1 for train, 2 for val and 3 for test
    period[user, movie] = 1 + np.digitize(progress, [0.8, 0.9])
    left, strengths, right = np.linalg.svd((period == 1).astype(float), full_matrices=False)
    scores = left * (strengths**3 / (strengths**2 + penalty)) @ right
    scores[(period == 1) | (period == 2)] = -np.inf
    best = np.argpartition(-scores, top, axis=1)[:, :top]
    found = (np.take_along_axis(period, best, axis=1) == 3).sum(1)
    return np.mean(found / (period == 3).sum(1))


def linear_score(blocks, labels, split, score=metrics.accuracy_score):
    """Logistic regression on blocks of columns, each scaled to unit rows. Validation picks its penalty."""
    table = sparse.hstack([sparse.csr_array(normalize(block)) for block in blocks], format="csr")
    rows = {name: np.flatnonzero(split == name) for name in ("train", "val", "test")}
    scores = {}
    for inverse_penalty in (1, 10, 100):
        model = LogisticRegression(C=inverse_penalty, max_iter=300)
        model = OneVsRestClassifier(model) if labels.ndim == 2 else model
        model.fit(table[rows["train"]], labels[rows["train"]])
        val, test = (score(labels[rows[name]], model.predict(table[rows[name]])) for name in ("val", "test"))
        scores[val] = test
    return scores[max(scores)]


def edge_matrix(path, shape=None):
    edges = pd.read_csv(path)
    return sparse.csr_array((np.ones(len(edges)), (edges.src, edges.dst)), shape)


def nodes_and_neighbours(name):
    nodes = pd.read_csv(DATA / name / "nodes.csv")
    (path,) = (DATA / name).glob("edges.csv*")
    one_way = edge_matrix(path, (len(nodes), len(nodes)))
    return nodes, one_way + one_way.T


def neighbour_means(name):
    """A node's features, and the mean of its neighbours'."""
    nodes, neighbours = nodes_and_neighbours(name)
    features = normalize(sparse.load_npz(DATA / name / "features.npz"))
    return linear_score([features, neighbours @ features], nodes.label.to_numpy(), nodes.split)


def acm():
    """A paper's features, and the means of the papers that share an author with it, and a subject."""
    papers = pd.read_csv(DATA / "acm/nodes_paper.csv")
    features = normalize(sparse.load_npz(DATA / "acm/features_paper.npz"))
    blocks = [features]
    for path in sorted((DATA / "acm").glob("edges_paper__*")):
        memberships = edge_matrix(path)
        group_means = normalize(memberships.T, "l1") @ features
        blocks.append(memberships @ group_means)
    return linear_score(blocks, papers.label.to_numpy(), papers.split)


def blogcatalog():
    """The leading singular vectors of the normalised adjacency matrix. Returns micro F1."""
    nodes, neighbours = nodes_and_neighbours("blogcatalog")
    scale = sparse.diags_array(neighbours.sum(1) ** -0.5)
    vectors, _, _ = svds(scale @ neighbours @ scale, k=128, random_state=0)
    labels = np.load(DATA / "blogcatalog/labels.npy")
    return linear_score([vectors], labels, nodes.split, lambda *both: metrics.f1_score(*both, average="micro"))
