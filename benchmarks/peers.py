"""scikit-dimension, DADApy and scikit-learn."""

import numpy as np

from benchmarks.inputs import PROBE_RIDGE, Work, manifold, probe_trajectory


def skdim_two_nn(count: int) -> Work:
    import skdim

    points = manifold(count)
    return lambda: [float(skdim.id.TwoNN().fit(points).dimension_)]


def dadapy_two_nn(count: int) -> Work:
    import dadapy

    points = manifold(count)
    return lambda: [float(dadapy.Data(points, maxk=2).compute_id_2NN("ml", mu_fraction=1)[0])]


def dadapy_gride(count: int) -> Work:
    import dadapy

    points = manifold(count)
    return lambda: dadapy.Data(points, maxk=64).return_id_scaling_gride(range_max=64)[0].tolist()


def sklearn_probes() -> Work:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)  # on fits this small, its two thread pools only get in each other's way
    states, labels = probe_trajectory()
    probe = make_pipeline(
        StandardScaler(), LogisticRegression(C=1 / (len(labels) * PROBE_RIDGE), max_iter=1000)
    )
    return lambda: [
        float(np.mean(probe.fit(x, labels).predict(x) == labels))
        for layers in states
        for x in layers
    ]
