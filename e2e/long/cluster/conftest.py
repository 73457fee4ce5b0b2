import pytest

from harness import cluster


@pytest.fixture
def namespace():
    with cluster.operator(), cluster.scratch_namespace("roundel-long") as namespace:
        yield namespace
        # Shown only if the test fails.
        print(namespace.kubectl("get", "hvd,pods,events", "--output=wide"))
        print(namespace.kubectl("logs", "--selector=roundel.dev/job", "--prefix", "--tail=30"))
