"""One deployment of the current code on the released backup, taken through its stages in order.

Each stage changes the database, so its fixture depends on the one before and returns what it
observed. Any selection of the tests therefore sees the same states.
"""

import sys
from pathlib import Path

import pytest

from tests.release import stages
from tests.release.deployment import ForkedDeployment, open_deployment
from tests.release.recording import find_wheel, load_recording


@pytest.fixture(scope="package")
def recording():
    return load_recording()


@pytest.fixture(scope="package")
def deployment(recording, tmp_path_factory):
    """The current API on the restored backup. Its worker starts in `drained_responses`."""
    command = [Path(sys.executable).with_name("evalr-server")]
    directory = tmp_path_factory.mktemp("release")
    with open_deployment(command, directory, ForkedDeployment) as deployment:
        stages.restore_backup(deployment, recording["api_keys"])
        yield deployment


@pytest.fixture(scope="package")
def restored_responses(deployment, recording):
    return stages.read_responses(deployment, recording["restored"])


@pytest.fixture(scope="package")
def application(deployment, restored_responses):
    """A client of the application that runs the released connector, as the tenant `connected`."""
    return deployment.start_application(find_wheel(), "connected")


@pytest.fixture(scope="package")
def drained_responses(deployment, recording, application):
    stages.drain_queues(deployment)
    return stages.read_responses(deployment, recording["drained"])


@pytest.fixture(scope="package")
def rebuilt_responses(deployment, recording, drained_responses):
    stages.rebuild_projections(deployment)
    return stages.read_responses(deployment, recording["rebuilt"])


@pytest.fixture(scope="package")
def trial_results(deployment, recording, rebuilt_responses):
    return stages.try_judges(deployment, recording["trials"])


@pytest.fixture(scope="package")
def erasure(deployment, recording, trial_results):
    """The result of erasing the thread `private`, and the responses afterwards."""
    result = stages.erase_private_thread(deployment)
    return {"result": result, "responses": stages.read_responses(deployment, recording["erased"])}


@pytest.fixture(scope="package")
def client(deployment, erasure):
    """A client of the tenant `default` after the last stage, when tests may add to its data."""
    return deployment.clients["default"]
