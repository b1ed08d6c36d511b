import signal
from contextlib import ExitStack

from support.servers import as_process, wait_until

ENDLESS = {"max_tokens": 4000, "n": 128, "ignore_eos": True, "temperature": 1}


def refuses_connections(client):
    try:
        client.connect().close()
    except ConnectionError:
        return True
    return False


def test_a_signal_stops_accepting_lets_a_stream_end_and_flushes_the_cache(tiny, tmp_path):
    with as_process(tiny(), "--cache-dir", tmp_path, "--shutdown-grace", 100) as client, client.connect() as idle:
        with client.opened(max_tokens=3000, ignore_eos=True) as chunks:
            next(chunks)
            client.process.terminate()
            wait_until(lambda: refuses_connections(client), 5)
            assert idle.recv(1) == b""
            assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert client.process.wait(20) == 0
        assert client.log().index("stopping") < client.log().index("done: prompt")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) > 3000 * 256


def test_a_stream_that_outlasts_the_grace_ends_with_an_error_event(tiny):
    with as_process(tiny(), "--shutdown-grace", 0.2) as client, client.opened(**ENDLESS) as chunks:
        client.process.send_signal(signal.SIGINT)
        assert list(chunks)[-1]["error"]["message"] == "the server is stopping"
        assert client.process.wait(20) == 0


def test_a_second_signal_exits_at_once(tiny):
    with as_process(tiny(), "--shutdown-grace", 100) as client, client.opened(**ENDLESS):
        client.process.terminate()
        wait_until(lambda: "stopping" in client.log())
        client.process.terminate()
        assert client.process.wait(5) == 130


def test_running_out_of_descriptors_is_survived_and_the_key_is_never_logged(tiny):
    few = ("sh", "-c", 'ulimit -n 96 && exec "$@"', "sh")
    with (
        as_process(tiny(), "--api-key", "sesame", prefix=few, WARMLM_LOG_LEVEL="debug") as client,
        ExitStack() as crowd,
    ):
        for _ in range(150):
            crowd.enter_context(client.connect())
        reply = client.openai.with_options(api_key="sesame").completions.create(model="x", prompt="a", max_tokens=2)
        assert (
            reply.usage.completion_tokens
            and client.send("GET", "/metrics", headers={"x-api-key": "sesam"}).status == 401
        )
        assert client.log().count("ulimit -n") == 1 and "Traceback" not in client.log() and "sesam" not in client.log()
