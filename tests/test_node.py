import os
import subprocess

from conftest import BINARY, QUICK_RETRIES, ROOT


def test_the_node_sdks_work_through_the_gateway(sim, tmp_path):
    config = tmp_path / "tidegate.toml"
    config.write_text(QUICK_RETRIES)
    command = [
        BINARY,
        "run",
        "--config",
        config,
        "--upstream",
        sim.url,
        "--",
        "node",
        "--test-reporter=tap",
        "sdks.test.js",
    ]
    env = os.environ | {"SIM_URL": sim.url}
    done = subprocess.run(command, cwd=ROOT / "tests/node", env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "# pass 7" in done.stdout, done.stdout + done.stderr
