"""What Triton's AMD compiler makes of the kernels. In child processes, because this one may be interpreting."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from redkiln.engine.models.reading import FORMATS
from redkiln.presets.runtimes import recipes
from support.commands import redkiln, redkiln_json

pytestmark = pytest.mark.slow

TARGETS = {"gfx1100", "gfx1151", "gfx1200", "gfx1201", "gfx950"}
KERNELS = {"project", "gate_up", "add_residual", "quantise", "dequantise", "gemm", "prepare_rows", "rope_cache"}
KERNELS |= {"split_attention", "merge_splits", "prefill_attention", "penalise", "draw"}
KERNELS |= {"split_gemm", "add_parts", "short_attention", "merge_rows"}
EXPERT_KERNELS = {"route", "sort_choices", "expert_gate_up", "expert_down", "grouped_gate_up", "grouped_down"}
DELTA_KERNELS = {f"delta_{name}" for name in ("step", "convolve", "solve", "scan", "gate")}
GEMMA_AND_GLM_KERNELS = {"add_normed", "cached_attention", "head_gemm", "latent_cache"}
OPTIONAL_KERNELS = {"admit", "admit_guesses", "fetch_experts", "persistent_feed_forward"}
LOADS_IN_FLIGHT = r"""
import re, torch
from redkiln.engine.hardware.placement import adjust_preset
from redkiln.engine.settings import Settings
from redkiln.kernels.elementwise.activation import empty_activation
from redkiln.kernels.formats.matrix import empty_matrix
from redkiln.kernels.matmul.matvec import project
from redkiln.kernels.core.offline import compiling_for
from redkiln.presets.preset import load_preset

for wide in (False, True):
    tile = adjust_preset(load_preset("radeon8060s"), Settings(wide_loads=wide)).matvec_qkv
    arguments = (empty_matrix("Q4_K", 2048, 16384, "meta"),), empty_activation(1, 16384, "meta"), 1e-6, tile
    with compiling_for("gfx1151") as compiled:
        project.kernel(torch.empty((1, 2048), device="meta"), *arguments)
    # Up to the last dot product, follow the count of outstanding loads: a wait lowers it to its argument.
    outstanding = most = 0
    loop = compiled[0].asm["amdgcn"].rpartition("v_dot4")[0]
    for event in re.findall(r"(?:buffer|global)_load|vmcnt\((\d+)\)", loop):
        outstanding = min(outstanding, int(event)) if event else outstanding + 1
        most = max(most, outstanding)
    print(most)
"""
THREE_CODEBOOKS = """
import torch
from redkiln.kernels.elementwise.activation import empty_activation
from redkiln.kernels.formats.matrix import empty_matrix
from redkiln.kernels.core.offline import compiling_for
from redkiln.kernels.matmul.persistent import empty_queue, persistent_feed_forward
from redkiln.presets.preset import load_preset

residual, weight = torch.empty((1, 4096), device="meta"), torch.empty(4096, device="meta")
normed, gated = (empty_activation(1, width, "meta") for width in (4096, 12288))
up, down = empty_matrix("IQ2_S", 12288, 4096, "meta"), empty_matrix("IQ2_S", 4096, 12288, "meta")
arguments = (up, up, down), empty_queue("meta"), 1e-6, "swiglu", load_preset("rx9000").matvec_gate_up, 64
with compiling_for("gfx1201") as compiled:
    persistent_feed_forward.kernel(residual, normed, weight, gated, *arguments)
print(compiled[0].asm["amdgcn"])
"""


AHEAD = """
import os, tempfile, torch
from redkiln.engine.backends.triton.precompile import precompile
from redkiln.kernels.core.offline import compiling_for
from redkiln.kernels.matmul.read import read_rows

def launch_all():
    for width in (256, 512, 256, 1024, 2048):
        read_rows.kernel(torch.empty(4, dtype=torch.int32), torch.empty((4, width), dtype=torch.int32), 1)

with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], compiling_for("gfx1100") as compiled:
    precompile(launch_all, [], lambda progress: print(progress.done, progress.total))
    before = len(os.listdir(os.environ["TRITON_CACHE_DIR"]))
    launch_all()
    print(len(compiled), len(os.listdir(os.environ["TRITON_CACHE_DIR"])) - before)
"""


MULTIPLY = """
import os, tempfile, torch
from contextlib import closing
from redkiln.engine.backends.triton.compiler_process import CompilerProcess, Launch
from redkiln.kernels.core.launch import redirected_launches
from redkiln.kernels.core.offline import compiling_for
from redkiln.kernels.formats.matrix import empty_matrix
from redkiln.kernels.matmul.gemm import gemm
from redkiln.presets.preset import load_preset

def multiply(preset, tokens):
    x, out = (torch.empty((tokens, 257), dtype=torch.float16, device="meta")[:, start:][:, :256] for start in (0, 1))
    gemm.kernel(out, empty_matrix("Q5_0", 256, 256, "meta"), x, load_preset(preset).gemm)
"""
APART = """
pickled = set()
with redirected_launches(lambda kernel, _, *given: pickled.add(Launch(kernel, *given).pickled())):
    multiply("generic", 70), multiply("generic", 96)
with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], closing(CompilerProcess("gfx1100")) as process:
    assert process.answer() and all(map(process.compile, pickled))
    with compiling_for("gfx1100"):
        multiply("generic", 70)
    print(len(pickled), len(os.listdir(os.environ["TRITON_CACHE_DIR"])))
"""
ON_HOPPER = """
with compiling_for("sm_90") as compiled:
    multiply("h100", 70)
print(compiled[0].asm["ptx"].partition("wgmma.mma_async")[0].count("wgmma.wait_group.sync.aligned 0"))
"""


def output_of(script):
    return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's torch brings its own Triton")
def test_the_gate_uses_the_triton_that_setup_installs():
    name, _, pinned = recipes().triton["windows" if sys.platform == "win32" else "linux"].partition("==")
    assert version(name).startswith(pinned.removesuffix(".*")), "Run the tests with `bootstrap.py --test`."


def test_every_preset_compiles_cleanly_for_its_own_targets():
    compiled = redkiln_json("kernels", "compile", "--quick")
    for target in TARGETS:
        assert {one["kernel"] for one in compiled if one["target"] == target} >= KERNELS
    assert {
        one["kernel"] for one in compiled
    } >= KERNELS | EXPERT_KERNELS | DELTA_KERNELS | OPTIONAL_KERNELS | GEMMA_AND_GLM_KERNELS
    assert {name for one in compiled for name in one["formats"]} == set(FORMATS)
    assert all(one["spills"] == 0 and one["lds_bytes"] <= 65536 and one["vgprs"] > 0 for one in compiled)
    for one in compiled:
        if one["kernel"] in ("project", "gate_up", "add_residual") and any("Q" in name for name in one["formats"]):
            assert one["dot_instructions"], one
        if one["kernel"] in ("gemm", "split_attention", "prefill_attention"):
            assert one["matrix_instructions"], one


def test_the_gate_fails_tiles_that_are_too_large_for_the_target():
    done = redkiln(
        "kernels", "compile", "--target", "gfx1100", "--shape", "qwen3-8b", "--format", "Q4_0", "--set", "preset=rdna4"
    )
    assert done.returncode == 1 and "prefill_attention of rdna4 on gfx1100 spills" in done.stderr


def test_the_gate_refuses_repeated_matrix_work_and_estimates_its_cost():
    def grouped_down(tile):
        narrowed = "--shape", "tiny-qwen3moe", "--format", "Q4_K", "--set", "preset=rx7900xtx"
        done = redkiln("kernels", "compile", *narrowed, "--set", f"tiles.short_expert_gemm={tile}", "--json")
        loops = [one["hot_loop"] for one in json.loads(done.stdout) if one["kernel"] == "grouped_down"]
        return done, min(loops, key=lambda loop: loop["peak_share"])

    (refused, repeating), (passed, sound) = grouped_down("32x64x64x8x1"), grouped_down("32x64x64x4x1")
    assert refused.returncode == 1 and "repeats" in refused.stderr and repeating["wmma"] == 4 * repeating["wmma_needed"]
    assert passed.returncode == 0 and sound["wmma"] == sound["wmma_needed"]
    assert sound["peak_share"] > 1.5 * repeating["peak_share"]


def test_compiling_ahead_counts_each_kernel_once_and_leaves_nothing_to_compile():
    assert output_of(AHEAD).splitlines()[-2:] == ["4 4", "4 0"]


def test_another_process_compiles_the_very_kernel_that_is_then_launched():
    assert output_of(MULTIPLY + APART).split() == ["1", "1"]


def test_on_hopper_a_product_is_awaited_before_its_operand_is_overwritten():
    assert int(output_of(MULTIPLY + ON_HOPPER)) == 1


def test_wide_loads_put_more_loads_in_flight():
    narrow, wide = map(int, output_of(LOADS_IN_FLIGHT).split())
    assert wide >= 1.5 * narrow


def test_the_persistent_kernel_needs_no_scratch_for_three_codebooks():
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", output_of(THREE_CODEBOOKS)) == ["0"]
