"""Uses of an LLM that need more than one call. They run in the backend's process."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from flexspec.backends.seam import Model


def stream(llm, prompt, **options):
    return list(llm.stream(prompt, **options))


def abandon_then_generate(llm, first, second, keep_reference, **options):
    """The second result, and the rest of the first stream if it was kept."""
    pieces = llm.stream(first, **options)
    start = [next(pieces), next(pieces)]
    if not keep_reference:
        del pieces
    result = llm.generate(second, **options)
    return result, [*start, *pieces] if keep_reference else None


def interleave(llms, prompts, **options):
    streams = [llm.stream(prompt, **options) for llm, prompt in zip(llms, prompts, strict=True)]
    rounds = list(itertools.zip_longest(*streams))
    return [[piece for piece in each if piece] for each in zip(*rounds, strict=True)]


def in_threads(llm, calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: llm.generate(call[0], **call[1]), calls))


def passes(llm, prompts, **options):
    """The results, and for each pass the model's name and the rows of each slot."""
    log, extend = [], Model.extend

    def recording(model, extensions, *arguments, **keywords):
        log.append((model.name, [len(each.tokens) for each in extensions]))
        return extend(model, extensions, *arguments, **keywords)

    with mock.patch.object(Model, "extend", recording):
        return llm.generate(prompts, **options), log


def interrupted_at(llm, line, bystander, victim, **options):
    """Ctrl-C after `line` lines of our code, while another stream is half way.

    Returns whether it struck, the other stream's pieces, and the result of a second try.
    """
    pieces = llm.stream(bystander, **options)
    start, lines = next(pieces), itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("flexspec."):
            return None
        # A real signal is not raised while a `with` block lets go of its lock.
        is_with = frame.f_code.co_name == "_wait_for"
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    struck = False
    sys.settrace(trace)
    try:
        llm.generate(victim, **options)
    except KeyboardInterrupt:
        struck = True
    finally:
        sys.settrace(None)
    return struck, [start, *pieces], llm.generate(victim, **options)


def joined(pieces):
    return [token for piece in pieces for token in piece.token_ids]
