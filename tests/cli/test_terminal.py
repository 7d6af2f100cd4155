"""`jaxinfer chat`."""

import signal
import subprocess

from serving import JAXINFER, SMOLLM, environment, wait_for


def test_ctrl_c_stops_the_reply_and_not_the_program(tmp_path):
    command = [
        *JAXINFER,
        "chat",
        SMOLLM,
        "--temperature=0",
        "--max-model-len=512",
        "--num-blocks=128",
    ]
    with (
        (tmp_path / "screen").open("w") as screen,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=screen, stderr=screen, env=environment()
        ) as chat,
    ):

        def type_and_await(line, text):
            chat.stdin.write(f"{line}\n".encode())
            chat.stdin.flush()
            wait_for(lambda: text in (tmp_path / "screen").read_text(), 300)

        type_and_await("Write a very long story that begins with: Once upon a time", "upon a")
        chat.send_signal(signal.SIGINT)
        type_and_await("word " * 600, "Use /clear")
        type_and_await("/clear\nWhat is the capital of France?", "is Paris.")
        chat.stdin.close()
        assert chat.wait(60) == 0
    assert "[stopped;" in (tmp_path / "screen").read_text()
