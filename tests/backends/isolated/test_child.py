"""The life of the child process, with a stand-in backend."""

import contextlib
import gc
import io
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flexspec
from flexspec import LLM, BackendError, ModelError, OptionError, errors
from flexspec.backends import selection
from flexspec.backends.seam import Extension
from tests.support import scenarios
from tests.support.child import open_models
from tests.support.process import CHECKOUT, succeed

from . import stand_in
from .stand_in import children, wait_until_dead


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return str(tmp_path)


@pytest.fixture
def load(folder, monkeypatch):
    monkeypatch.setattr(selection, "_choose_and_load", stand_in.load)
    monkeypatch.setattr(flexspec.llm, "_kept", None)
    errors.warn_once.cache_clear()
    yield lambda **options: LLM(folder, isolate=True, **options)
    flexspec.llm._kept = None
    gc.collect()
    assert not children()


def count_from(llm, token):
    return llm.generate([token], max_new_tokens=3).token_ids


@contextlib.contextmanager
def ctrl_c():
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        yield
    timer.join()


def test_errors_keep_their_class_and_text_and_the_llm_goes_on(load):
    llm = load()
    for token, kind, text in [
        (stand_in.LOOKUP, KeyError, "'lost'"),
        (stand_in.WORDY, stand_in.WordyError, "3 things went wrong"),
    ]:
        with pytest.raises(kind, match="in _act_on") as caught:
            count_from(llm, token)
        assert str(caught.value) == text
    with pytest.raises(BackendError, match=r"RuntimeError.*does not pickle"):
        count_from(llm, stand_in.LOCKED)
    with pytest.raises(RuntimeError, match="cannot move"):
        count_from(llm, stand_in.IMMOVABLE)
    assert count_from(llm, 1) == [2, 3, 4]


def test_a_batch_that_runs_out_of_memory_is_halved(load, caplog):
    results = load().generate([[stand_in.CROWDED]] * 2, max_new_tokens=1)
    assert [result.token_ids for result in results] == [[stand_in.CROWDED + 1]] * 2
    assert "max_batch is now 1" in caplog.text


def test_a_pass_is_one_round_trip(load, folder):
    [model] = open_models("auto", folder, isolate=True)
    assert model.pays_for_each_leaf
    [child] = children()
    model.extend([Extension(0, [1, 2, 3], [-1, 0, 0]), Extension(1, [4])])
    child.suspend()  # so that a call which waited for it would never return
    model.keep(0, [0, 2])
    model.rewind(0, np.array([1, 9]))
    model.release(1)
    child.resume()
    scores = model.extend([Extension(0, [7]), Extension(1, [8])])
    assert [each.ids.tolist() for each in scores] == [[[8]], [[9]]]


def test_what_the_child_says_reaches_stderr_and_logging(load, capfd, caplog):
    with contextlib.redirect_stderr(io.StringIO()) as notebook:
        load(max_length=stand_in.LOAD_TALKS)
        load(max_length=stand_in.LOAD_TALKS)
    for text in ("from Python ✓\n", "from native code\n", "UserWarning: from warnings"):
        assert notebook.getvalue().count(text) == 2
    assert caplog.messages == ["flexspec: from flexspec"]
    assert capfd.readouterr() == ("", "")


def test_an_abort_is_an_error_with_the_last_lines(load):
    last_lines = r"killed by SIGABRT. Its last lines:\n  line 29980\n(.*\n){18}  line 29999\nMake"
    with pytest.raises(BackendError, match=last_lines):
        load(max_length=stand_in.LOAD_ABORTS)
    llm = load()
    for token in (stand_in.ABORT, 1):
        with pytest.raises(BackendError, match=last_lines):
            count_from(llm, token)
        assert not children()


def test_a_load_that_fails_leaves_no_process(load, monkeypatch):
    with pytest.raises(ModelError, match=r"^no good$") as _kept_by_a_notebook:
        load(max_length=stand_in.LOAD_FAILS)
    assert not children()
    with ctrl_c():
        load(max_length=stand_in.LOAD_STALLS)
    assert not children()
    with pytest.raises(TypeError, match="cannot pickle"):
        load(quantization_config=dict(lock=threading.Lock()))
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(BackendError, match=r"could not start.*/no/such/python"):
        load()


def test_generate_replaces_a_child_that_died_or_holds_another_model(load, folder):
    def generate(token, **options):
        return flexspec.generate([token], folder, isolate=True, max_new_tokens=1, **options)

    with pytest.raises(BackendError, match="SIGABRT"):
        generate(stand_in.ABORT)
    assert generate(1).token_ids == [2]
    [first] = children()
    with pytest.raises(KeyError) as _kept_by_a_notebook:
        generate(stand_in.LOOKUP)
    assert children() == [first]
    assert generate(2, max_length=50).backend == "beside 0"
    [second] = children()
    second.kill()
    os.waitid(os.P_PID, second.pid, os.WEXITED | os.WNOWAIT)
    assert generate(3, max_length=50).token_ids == [4]


def test_ctrl_c_works_while_the_child_is_stopped(load):
    llm = load()
    [child] = children()
    other = llm.stream([50], max_new_tokens=40)
    start = next(other)
    child.suspend()
    for _ in range(2):
        with ctrl_c():
            count_from(llm, 10)
    child.resume()
    assert count_from(llm, 1) == [2, 3, 4]
    assert scenarios.joined([start, *other]) == list(range(51, 91))
    child.suspend()
    llm.close()
    assert not children()


def test_ctrl_c_at_any_line_leaves_the_llm_usable(load):
    llm = load()
    for line in range(0, 100_000, 7):
        struck, other, again = scenarios.interrupted_at(llm, line, [50], [1], max_new_tokens=3)
        assert (scenarios.joined(other), again.token_ids) == ([51, 52, 53], [2, 3, 4])
        if not struck:
            break
    assert line > 300


def test_the_child_ends_with_the_llm_and_its_streams(load):
    llm = load()
    with pytest.raises(KeyError) as _kept_by_a_notebook:
        count_from(llm, stand_in.LOOKUP)
    with pytest.raises(OptionError) as _also_kept:
        llm.generate([1], colour="green")
    read, unread = llm.stream([1], max_new_tokens=3), llm.stream([1])
    llm.close()
    assert scenarios.joined(read) == [2, 3, 4]
    assert len(children()) == 1
    unread.close()
    assert not children()

    cycle = [load()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert not children()


def test_the_child_outlives_the_thread_that_loaded_it_and_serves_others(load):
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(load).result()
    results = scenarios.in_threads(llm, [([i], dict(max_new_tokens=30)) for i in range(6)])
    assert [each.token_ids for each in results] == [list(range(i + 1, i + 31)) for i in range(6)]


@pytest.fixture
def script(folder):
    """The text of a script that has no __main__ guard, and in which `load()` makes an LLM."""
    preamble = f"""
        import flexspec, os, signal, sys, threading
        from flexspec.backends import selection
        from tests.backends.isolated import stand_in
        selection._choose_and_load = stand_in.load
        load = lambda: flexspec.LLM({folder!r}, isolate=True)
        count = lambda llm, token=1: llm.generate([token], max_new_tokens=2).token_ids
    """
    return lambda body: textwrap.dedent(preamble) + textwrap.dedent(body)


def test_a_script_among_stray_modules_with_a_daemonic_worker(script, tmp_path):
    for name in ("flexspec", "numpy", "random", "ctypes"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stray module was imported')")
    (tmp_path / "app").mkdir()
    body = script("""
        import multiprocessing
        sys.path[0] = ""  # as in a notebook that has changed folder since its imports
        def work():
            print(count(llm := load()), stand_in.children()[0].pid, flush=True)
            os._exit(0)
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join()
    """)
    start = f"import sys, multiprocessing.popen_fork; sys.path.insert(1, {str(CHECKOUT)!r})"
    (tmp_path / "app/main.py").write_text(start + body)
    done = succeed(sys.executable, "app/main.py", cwd=tmp_path)
    tokens, _, pid = done.stdout.rpartition(" ")
    assert (tokens, done.stderr) == ("[2, 3]", "")
    wait_until_dead(int(pid))


def test_the_terminals_ctrl_c_spares_the_child_and_exit_reaps_it(script):
    body = script("""
        llm = load()
        try:
            os.killpg(0, signal.SIGINT)
            threading.Event().wait()
        except KeyboardInterrupt:
            print(count(llm), stand_in.children()[0].pid)
        threading.Thread(target=count, args=[llm, stand_in.STALL], daemon=True).start()
    """)
    done = succeed(sys.executable, "-c", body, cwd=CHECKOUT, start_new_session=True)
    tokens, _, pid = done.stdout.rpartition(" ")
    assert (tokens, done.stderr.replace("stalling\n", "")) == ("[2, 3]", "")
    assert not os.path.exists(f"/proc/{int(pid)}")


def test_a_fork_neither_uses_nor_kills_nor_keeps_the_child_of_a_killed_parent(script):
    body = script("""
        import warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python 3.12's
        llm = load()
        [child] = stand_in.children()
        if not os.fork():
            try:
                count(llm)
            except flexspec.BackendError as error:
                print(error, count(load()))
            llm.close()
            sys.exit()
        os.wait()
        if not os.fork():
            sys.stdin.read()  # outlives the parent, with copies of all its descriptors
            os._exit(0)
        print(count(llm), child.pid, sep="\\n", flush=True)
        count(llm, stand_in.STALL)
    """)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", body], cwd=CHECKOUT, text=True, **pipes) as parent:
        assert parent.stderr.readline() == "stalling\n"
        parent.kill()
        refusal, tokens, pid = (parent.stdout.readline() for _ in range(3))
        wait_until_dead(int(pid))
    assert refusal.endswith("make a new one in the forked process [2, 3]\n")
    assert tokens == "[2, 3]\n"
