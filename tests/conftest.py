import dataclasses
import functools
import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, on import
torch.set_num_threads(1)

# A device context lists the factories that it redirects once, at first use. It must not list the poisoning ones.
with torch.device("meta"):
    torch.empty(0)

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    skips = {
        "gpu": pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
        "interpreter": pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter: set CUDA_VISIBLE_DEVICES=''"),
    }
    for item in items:
        for name, skip in skips.items():
            if item.get_closest_marker(name):
                item.add_marker(skip)


def pytest_runtest_setup(item):
    """Where this GPU lacks a test's code path, another of its family stands in."""
    variant = item.callspec.params.get("variant") if hasattr(item, "callspec") else None
    if HAS_GPU and item.get_closest_marker("gpu") and variant:
        from support.standard import facts_of, families_here

        if not variant.runs_on(facts_of("cuda")):
            others = [other for other in families_here() if other.family == variant.family]
            item.callspec.params["variant"] = others[0] if others else pytest.skip(f"this GPU has no {variant.family}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The sizes of the forced paths were chosen for Hopper, where one that does not fit fails."""
    from ostinato import UnsupportedError

    try:
        return (yield)
    except UnsupportedError as error:
        from support.standard import facts_of

        if "variant" in item.fixturenames and HAS_GPU and "do not fit" in str(error) and not facts_of("cuda").has_wgmma:
            pytest.skip(f"on this GPU, {error}")
        raise


def poisoning(allocate):
    @functools.wraps(allocate)
    def allocate_poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        # All bits set is a NaN in whichever float type an integer buffer is made to hold.
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else -1)
        return tensor

    return allocate_poisoned


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fresh memory holds NaN, so that a missed store cannot pass by luck.

    PyTorch's deterministic mode would do this too, but it also swaps GPU operators for ones that users never run.
    """
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """Triton's interpreter patches its whole language at every device-function call. Once a launch is enough."""
    if HAS_GPU or importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    languages = (interpreter.tl, interpreter.tl.core)

    @functools.cache
    def languages_of(function):
        return tuple(any(value is language for value in function.__globals__.values()) for language in languages)

    def patch_once(function):
        if languages_of(function) in patched:
            return None
        patched.add(languages_of(function))
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        # Half of its time goes to overflow checks, whose results it drops outside debug mode.
        options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
