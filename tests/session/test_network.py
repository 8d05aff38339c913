"""An isolated job's sockets reach each other, and nothing else. Every server here is the test's own."""

import contextlib
import json
import socket

import pytest
from support.users import said

KINDS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM, "127.0.0.1"),
    "tcp on every address": (socket.AF_INET, socket.SOCK_STREAM, ""),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM, ""),
    "path": (socket.AF_UNIX, socket.SOCK_STREAM, None),
}
SENDS = """
import json, socket, sys
for family, kind, address in json.loads(sys.argv[1]):
    address = address if type(address) is str else tuple(address)
    for send in ("connect", "sendto", "sendmsg") if kind == socket.SOCK_DGRAM else ("connect",):
        with socket.socket(family, kind) as own:
            try:
                if send == "connect":
                    own.connect(address), own.send(b"x")
                else:
                    own.sendto(b"x", address) if send == "sendto" else own.sendmsg([b"x"], [], 0, address)
                print("sent")
            except ConnectionRefusedError:
                print("refused")
"""


def has_heard(server):
    server.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        return bool(server.recv(1) if server.type == socket.SOCK_DGRAM else server.accept()[0].close() or True)
    return False


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_tracker_on_this_machine_is_reached_only_if_that_is_allowed(user, is_allowed, monkeypatch):
    monkeypatch.chdir(user.folder)
    with contextlib.ExitStack() as stack:
        servers, targets = [], []
        for family, kind, host in KINDS.values():
            servers.append(server := stack.enter_context(socket.socket(family, kind)))
            server.bind("tracker.sock" if host is None else (host, 0))
            server.listen() if kind == socket.SOCK_STREAM else None
            targets.append((family, kind, "tracker.sock" if host is None else ("127.0.0.1", server.getsockname()[1])))
        options = ["--allow-network"] * is_allowed
        outcome = user.isolated("peak", *options, user.workspace.write(SENDS), json.dumps(targets))
        assert outcome.stdout.split() == ["sent" if is_allowed else "refused"] * 6, outcome.stderr
        assert list(map(has_heard, servers)) == [is_allowed] * len(servers)
    assert (f"could not reach 127.0.0.1, port {targets[0][2][1]}" in said(outcome)) != is_allowed
    assert ("--allow-network" in outcome.stderr) != is_allowed


def test_the_job_reaches_its_own_servers_even_at_a_port_that_is_taken_outside(user):
    source = """
    import multiprocessing, os, socket, sys
    port = int(sys.argv[1])
    hosts = [("127.0.0.1", {}), ("", {})]
    hosts += [("::", {"family": socket.AF_INET6, "dualstack_ipv6": True})] * socket.has_dualstack_ipv6()
    for host, options in hosts:
        with socket.create_server((host, port if host == "127.0.0.1" else 0), **options) as server:
            socket.create_connection(("localhost", server.getsockname()[1])).send(b"1")
            assert server.accept()[0].recv(1) == b"1"
    server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    server.bind(("", 0)), client.sendto(b"2", ("127.0.0.1", server.getsockname()[1]))
    server.sendto(*server.recvfrom(1))
    os.mkdir(folder := "long" * 24)
    with socket.create_server(f"{folder}/own.sock", family=socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as own:
        own.connect(f"{folder}/own.sock")
    with multiprocessing.Manager() as manager:
        print(client.recv(1), manager.list([3])[0])
    """
    with socket.create_server(("127.0.0.1", 0)) as outside:
        outcome = user.isolated("peak", user.workspace.write(source), str(outside.getsockname()[1]))
        assert outcome.stdout == "b'2' 3\n" and not has_heard(outside), outcome.stderr
    assert "--allow-network" not in outcome.stderr


def test_fix_names_the_option_to_a_job_that_fails_for_want_of_the_network(workspace):
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        source = f"import socket\nsocket.create_connection({tracker.getsockname()})"
        outcome = workspace.unleak("fix", workspace.write(source))
    assert outcome.status == 1 and said(outcome).count("add --allow-network") == 2, outcome.stderr


def test_a_cached_model_of_the_hub_loads_and_another_gets_the_hint(workspace):
    pytest.importorskip("huggingface_hub")
    commit, model = "0" * 40, "hub/models--someone--tiny"
    workspace.write(commit, f"{model}/refs/main"), workspace.write("{}", f"{model}/snapshots/{commit}/config.json")
    source = """
    from huggingface_hub import hf_hub_download
    print(open(hf_hub_download("someone/tiny", "config.json")).read())
    hf_hub_download("someone/other", "config.json")
    """
    with socket.create_server(("127.0.0.1", 0)) as hub:
        workspace.environment |= {
            "HF_HOME": str(workspace.folder),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
        }
        outcome = workspace.unleak("peak", workspace.write(source))
    assert (outcome.status, outcome.stdout) == (1, "{}\n") and "Retrying" not in outcome.stderr, outcome.stderr
    assert "add --allow-network" in said(outcome)
