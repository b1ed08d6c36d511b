"""The first minutes: each mistake gets one sentence and a non-zero exit."""

import http.server
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from support.engines import TIERS, needs_kernels
from support.servers import as_process, warmlm

from warmlm.cli import _parser
from warmlm.cli.flags import read_settings


def complaint(*arguments, **environment):
    result = warmlm("serve", "--port", "0", *arguments, **environment)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("warmlm listening")]
    assert result.returncode == 1 and line.startswith("warmlm: ")
    return line


@pytest.fixture(scope="module")
def hub():
    """Refuses every model, in the way that its name asks for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if "gated" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("owner/typo", "check the spelling"),
        ("owner/gated", "accept its terms"),
        ("./no/such", "no folder"),
        ("model.Q4_0.gguf", "no GGUF file"),
        ("a b", "check the spelling"),
    ],
)
def test_a_model_that_cannot_be_had(hub, model, words):
    assert words in complaint(model, HF_ENDPOINT=hub)


def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    assert "can't be reached" in complaint("owner/name", HF_ENDPOINT=f"http://127.0.0.1:{port}")


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in complaint("--port", taken.getsockname()[1])


def test_a_damaged_model(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"not tensors")
    assert "can't load" in complaint(folder, WARMLM_KERNELS="stock")


def test_help_imports_no_mlx():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "warmlm", "serve", "--help"], capture_output=True, text=True
    )
    assert "--cache-memory" in result.stdout and not {"mlx", "numpy", "transformers"} & set(result.stderr.split())


def test_flags_beat_variables_and_have_second_spellings(monkeypatch):
    for name, value in {
        "PORT": "1",
        "THREADS": "9",
        "CACHE_DISK": "1.5G",
        "ALLOW_HOST": "a,b",
        "TRUST_REMOTE_CODE": "true",
    }.items():
        monkeypatch.setenv(f"WARMLM_{name}", value)
    got = read_settings(_parser().parse_args(["serve", "--target", "m", "--nthreads", "3", "--topp", "0.5"]))
    assert (got.model, got.port, got.threads, got.top_p, got.cache_disk, got.allow_host, got.trust_remote_code) == (
        "m",
        1,
        3,
        0.5,
        3 * 2**29,
        ("a", "b"),
        True,
    )
    assert "WARMLM_PARALLEL" in complaint(WARMLM_PARALLEL="many")


@needs_kernels
@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("find_spec = lambda name: None", "install a C++ compiler"),
        ("mx.__version__ = '0.1.0'", "not 0.1.0; run pip install"),
    ],
)
def test_without_usable_kernels_it_serves_on_stock_mlx_and_says_so_once(tiny, fault, advice):
    program = f"import sys, warmlm.cli, warmlm.kernels.backend as b; b.{fault}; warmlm.cli.main(sys.argv[4:])"
    # With no compiler on the path either: MLX must not need one at run time.
    with as_process(tiny(), "--device", "cpu", prefix=[sys.executable, "-c", program], PATH="/nonexistent") as client:
        assert client.chat(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        assert (client.get("/health")["kernels"], client.log().count(advice)) == ("stock", 1)


@pytest.mark.parametrize("kernels", [*TIERS[-1:], "stock"])
def test_a_tier_can_be_forced_and_few_open_files_will_do(tiny, kernels):
    with as_process(tiny(), prefix=["sh", "-c", 'ulimit -n 256; exec "$@"', "-"], WARMLM_KERNELS=kernels) as client:
        assert client.get("/health")["kernels"] == kernels


def test_cache_list_and_clear(tiny, tmp_path):
    with as_process(tiny(), "--cache-dir", tmp_path) as client:
        client.post("/v1/completions", prompt=[1] * 77, max_tokens=1)
    size, _, tokens, *_, model, _ = warmlm("cache", "list", "--cache-dir", tmp_path).stdout.splitlines()[1].split()
    assert (float(size) >= 0, tokens, model) == (True, "77", tiny().name)
    assert warmlm("cache", "clear", WARMLM_CACHE_DIR=str(tmp_path)).returncode == 0 and not list(tmp_path.glob("*/*"))


def test_bench(tiny):
    lines = warmlm("bench", tiny()).stdout.splitlines()[1:]
    assert [line[:18].strip() for line in lines] == ["prefill", "decode", "warm first token", "memory bandwidth"]
    assert all(float(line[18:].split()[0]) > 0 for line in lines[:3])


def test_the_port_can_open_before_any_other_library_is_imported():
    program = """
import sys
before = set(sys.modules)
import warmlm.cli.commands.serve, warmlm.server
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["warmlm"]
