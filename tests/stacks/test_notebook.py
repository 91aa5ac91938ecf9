"""A real IPython kernel."""

import pytest
from jupyter_client.manager import KernelManager
from programs import PRELUDE, answer, clean_environment

pytestmark = pytest.mark.slow


@pytest.fixture
def cell(folder):
    manager = KernelManager(
        transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json")
    )
    manager.start_kernel(cwd=folder, env=clean_environment(IPYTHONDIR=str(folder / "ipython")))
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(timeout=60)

    def cell(source):
        outputs = []
        client.execute_interactive(source, output_hook=outputs.append, timeout=120)
        return "".join(output["content"].get("text", "") for output in outputs)

    yield cell
    client.stop_channels()
    manager.shutdown_kernel()


def test_a_failing_cell_is_explained_with_its_source_while_the_kernel_lives(folder, cell):
    assert cell(PRELUDE + "tracer.install()") == ""
    assert cell("tracer.install()\nscale = torch.tensor([-1.0]).sqrt()") == ""
    shown = cell("torch.distributions.Normal(0.0, scale)")
    assert "--> In[2]:2\n2 | scale = torch.tensor([-1.0]).sqrt()" in shown
    [run] = answer(folder, "runs")
    assert (run["name"][:8], run["state"], run["verdict"]) == ("notebook", "running", "harmed")
    assert [row["op"] for row in answer(folder, "query", "ops with nan at In[2]:2")] == ["sqrt"]

    cell("tracer.install()\nscale = torch.tensor([1.0]).sqrt()")
    assert [run["verdict"] for run in answer(folder, "runs")] == ["healthy", "harmed"]
