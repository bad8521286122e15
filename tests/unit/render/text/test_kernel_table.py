"""The table of kernels, as text and as CSV."""

import csv
import io
import re

import pytest

from hpcenergy.analysis.names import demangled, display_names, short_name
from hpcenergy.render.text.cells import width
from hpcenergy.render.text.grids import as_text
from hpcenergy.render.text.kernel_table import csv as kernels_csv
from hpcenergy.render.text.kernel_table import kernel_table, power_sentences, timing_sentence
from hpcenergy.render.text.region_table import View
from support.jobs import amount
from support.synthetic import counter, cpu
from support.traced_jobs import IDLE, UNTRACED, Job, Work, loop


def summary_of(names, unread=(), **options):
    """Each kernel runs once, for 0.2 s, and draws less than the one before."""
    job = Job(len(names) / 4 + 2)
    job.process([Work(name, 600 - 10 * n, 1 + n / 4, 1.2 + n / 4) for n, name in enumerate(names)], **options)
    return job.finish(unread=unread, more=[cpu(energy=counter(100, job.seconds))]).summary()


def rows_of(summary, show_all=False):
    """Each row's cells by its name."""
    lines = as_text(kernel_table(summary, View(show_all))).splitlines()
    assert max(map(width, lines)) <= 80
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in lines[1:])}


@pytest.mark.parametrize("show_all", [False, True])
def test_rows_add_up_with_the_smaller_kernels_in_one(show_all):
    summary = summary_of([f"k{n}" for n in range(30)])
    rows = rows_of(summary, show_all)
    joules = sum(amount(cells[1]) for cells in rows.values())
    shares = [float(cell[:-1]) for cells in rows.values() for cell in cells if cell.endswith("%")]
    assert [joules, sum(shares)] == pytest.approx([summary["energy"]["gpu"]["value"], 100], rel=0.005)
    assert ("k20" in rows) == show_all
    assert show_all or rows["(10 smaller kernels)"][2:4] == ["2.00 s", "10"]


def test_extrapolated_rows_are_marked():
    job = Job(6)
    job.process(loop({"a": (10, 500)}, 0.5, 5.9), windows=[(0, 2), (5, 6)])
    [table] = kernel_table(job.finish().summary(), View())
    seconds, calls = next(row[3:5] for row in table.texts() if row[0] == "a")
    assert (calls, seconds[0]) == (f"~{len(job.work)}", "~")


def test_unknown_energy_is_a_dash_in_the_table_and_empty_in_the_csv():
    summary = summary_of([f"k{n}" for n in range(30)], unread=["GPU-a"])
    assert rows_of(summary)[IDLE][:2] == ["-"] * 2
    assert rows_of(summary)["(10 smaller kernels)"] == ["-", "-", "2.00 s", "10"]
    first, *_ = csv.DictReader(io.StringIO(kernels_csv(summary)))
    assert [first[key] for key in ("share", "watts", "joules_high", "basis")] == ["", "", "", "measured"]


@pytest.mark.parametrize(("lost", "is_shown"), [(0.001, False), (0.03, True)])
def test_time_that_was_not_traced_has_a_row_unless_it_is_a_moment(lost, is_shown):
    summary = summary_of(["a", "b"], lost=[(1.21, 1.21 + lost)])
    assert (UNTRACED in rows_of(summary)) == is_shown
    assert UNTRACED in rows_of(summary, show_all=True)


def test_a_user_s_names_stay_text():
    summary = summary_of(["\x1b[2Jred\nline", "=1+1", "流" * 90, "x" * 5000, 'a,"b"'])
    assert {"\\x1b[2Jred\\nline", "=1+1"} <= rows_of(summary).keys()
    names = {row["name"] for row in csv.DictReader(io.StringIO(kernels_csv(summary)))}
    assert {"\\x1b[2Jred\\nline", "'=1+1", "x" * 5000, 'a,"b"'} <= names


def test_the_csv_has_each_row_s_figures():
    summary = summary_of(["a", "copy in"])
    rows = list(csv.DictReader(io.StringIO(kernels_csv(summary))))
    for row, entry in zip(rows, summary["kernels"], strict=True):
        assert [row["name"], row["kind"]] == [entry["name"], entry["kind"]]
        assert row["calls"] == str(entry["calls"] or "")
        assert row["resolution"] == entry["joules"]["resolution"]
        for key in ("seconds", "watts", "joules"):
            cells = [float(row[key + suffix]) for suffix in ("", "_low", "_high")]
            assert cells == [entry[key][bound] for bound in ("value", "low", "high")]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("stencil(double const*, double*, int)", "stencil"),
        ("(anonymous namespace)::scale<float, 4>(float*)", "scale"),
        (
            "at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>, "
            "std::array<char*, 1ul> >(int, at::native::FillFunctor<float>, std::array<char*, 1ul>)",
            "vectorized_elementwise_kernel<FillFunctor>",
        ),
        ("apply<Solver::step()::{lambda(int)#1}>(int)", "apply<step>"),
    ],
)
def test_a_c_plus_plus_name_is_cut_to_its_telling_words(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize(
    "name",
    ["Solver::flux", IDLE, "b <- a (host)", "halo pack (x)", "copy (host to device)", "Grid::fill (2)"],
)
def test_a_label_is_left_as_it_is(name):
    assert short_name(name) == name


def test_jax_s_ranges_go_by_their_operation_and_differ_by_their_function():
    names = {
        "Thunk:#name=jit(advance)/jit(fft)/fft,hlo_op=fft.2.0,unique_hlo_op_id=21474836482#": "fft.2.0",
        "XlaModule:#prefix=args[0],hlo_module=jit_stage#": "jit_stage",
        "XlaCompile:#module=jit_stage#": "XlaCompile jit_stage",
        "Thunk:#name=jit(seed),hlo_op=fusion,unique_hlo_op_id=4294967297#": "fusion [seed]",
        "Thunk:#name=jit(advance)/while,hlo_op=fusion,unique_hlo_op_id=21474836484#": "fusion [advance]",
        "Thunk:#hlo_op=copy.1,unique_hlo_op_id=4294967297#": "copy.1",
        "Thunk:#hlo_op=copy.1,unique_hlo_op_id=8589934593#": "copy.1 [#2]",
    }
    assert display_names(names) == names


def convolution(rows, element="f"):
    """A symbol of CUTLASS's kind, which is too long for libstdc++ to demangle."""
    return (
        "_ZN17cutlass__5x_cudnn6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS1_11threadblock"
        f"22ImplicitGemmMultistageINS_4gemm9GemmShapeILi{rows}ELi64ELi32EEE{element}"
        f"{'NS_11MatrixShapeILi128ELi16EEE' * 40}EEEEEvNT_6ParamsE"
    )


def test_symbols_that_are_too_long_for_the_demangler_are_readable_and_stay_apart():
    full = [demangled(one) for one in (convolution(256), convolution(128), convolution(128, "d"))]
    assert full[0].startswith("cutlass__5x_cudnn::Kernel<conv::kernel::ImplicitGemmConvolution, ")
    short = "Kernel<ImplicitGemmConvolution, ImplicitGemmMultistage, GemmShape, MatrixShape, Params>"
    assert {short_name(one) for one in full} == {short}
    assert display_names(full)[full[0]] == f"{short} [256]"
    assert len(set(display_names(full).values())) == 3


def test_kernels_that_differ_only_in_what_is_cut_can_be_told_apart():
    rows = rows_of(summary_of(["_Z5scaleIfEvPT_", "_Z5scaleIdEvPT_", "_Z4axpyPf"]))
    assert {"scale [float]", "scale [double]", "axpy"} <= rows.keys()


@pytest.mark.parametrize(
    ("timing", "fraction", "sentence"),
    [
        (None, None, ""),
        ("fences", None, "Kokkos kernels were timed on the host, with fences."),
        ("cupti", 1.0, "CUPTI traced every kernel on the GPU."),
        ("cupti", 0.997, "CUPTI traced 99.7% of the kernels' time on the GPU."),
        ("cupti", 0.42, "CUPTI traced 42% of the kernels' time on the GPU."),
        ("cupti", 0.021, "CUPTI traced 2.1% of the kernels' time on the GPU."),
    ],
)
def test_one_line_says_how_kernels_were_timed(timing, fraction, sentence):
    assert timing_sentence({"kernel_timing": timing, "traced_fraction": fraction}) == sentence


def test_unresolved_kernels_are_explained_only_if_there_are_some():
    job = Job(3)
    job.process(loop({"a": (0.7, 600), "b": (0.4, 250)}, 0.5, 2.5))
    assert "--replay" in power_sentences(job.finish().summary())[-1]
    assert power_sentences(summary_of(["a"])) == []
