import pytest

from hpcenergy.analysis.power.gpu_identity import selected
from hpcenergy.model.sensor import Gpu

NVIDIA = [
    Gpu("GPU-8932f937-d72c", "cuda", []),
    Gpu("GPU-89ab0000-1111", "cuda", ["MIG-aaaa-01", "MIG-aaaa-02"]),
    Gpu("GPU-cccc0000-2222", "cuda", []),
]
AMD = [Gpu(name, "rocm", [f"GPU-{name}{name}00000000000001"]) for name in "abcd"]
INTEL = [
    Gpu("x", "level_zero", ["x.0", "x.1"]),
    Gpu("y", "level_zero", []),
    Gpu("z", "level_zero", ["0", "1"]),
]
ALL = AMD + NVIDIA + INTEL


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("NoDevFiles", []),
        ("1,0", [1, 0]),
        ("0,-1,1", [0]),
        ("2,3,0", [2]),
        ("2, 0,", [2, 0]),
        ("²", []),
        pytest.param("9" * 5000, [], id="huge"),
        ("GPU-8932f937", [0]),
        ("GPU-CCCC,GPU-8932", [2, 0]),
        ("GPU-89", []),
        ("GPU-dead,0", []),
        ("MIG-aaaa-02", [1]),
        ("MIG-aaaa-01,MIG-aaaa-02", [1, 1]),
        ("MIG-GPU-89ab0000-1111/1/0", [1]),
    ],
)
def test_cuda_takes_indices_and_uuids_up_to_the_first_bad_entry(value, indices):
    variables = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
    assert selected(ALL, "cuda", variables) == [NVIDIA[index].id for index in indices]


def rocm(rocr=None, hip=None, cuda=None, ordinal=None):
    variables = {
        "ROCR_VISIBLE_DEVICES": rocr,
        "HIP_VISIBLE_DEVICES": hip,
        "CUDA_VISIBLE_DEVICES": cuda,
        "GPU_DEVICE_ORDINAL": ordinal,
    }
    return "".join(selected(ALL, "rocm", {k: v for k, v in variables.items() if v is not None}))


@pytest.mark.parametrize(
    ("value", "ids"),
    [
        (None, "abcd"),
        ("", ""),
        ("3,1", "db"),
        ("0,9,1", "a"),
        ("1,1,2", "b"),
        ("gpu-CC,0", "ca"),
        ("GPU-", ""),
    ],
)
def test_rocr_takes_indices_and_uuids_up_to_a_bad_or_repeated_entry(value, ids):
    assert rocm(rocr=value) == ids


@pytest.mark.parametrize("name", ["hip", "cuda", "ordinal"])
def test_the_other_rocm_variables_index_what_rocr_leaves(name):
    assert rocm(**{name: "1,1,0"}) == "ba"
    assert rocm(rocr="2,3", **{name: "1"}) == "d"
    assert rocm(rocr="2,3", **{name: "2"}) == ""


def test_only_the_first_of_them_that_is_not_empty_applies():
    assert rocm(hip="1", cuda="2", ordinal="3") == "b"
    assert rocm(hip="", cuda="2", ordinal="3") == "c"


@pytest.mark.parametrize(("value", "ids"), [("0,1", "ab"), ("3", "d"), ("2,3", "cd"), ("1,2", "cb")])
def test_one_list_in_every_rocm_variable_selects_all_of_its_gpus(value, ids):
    assert rocm(rocr=value, cuda=value, ordinal=value) == ids


def level_zero(mask, hierarchy):
    variables = {"ZE_AFFINITY_MASK": mask, "ZE_FLAT_DEVICE_HIERARCHY": hierarchy}
    return "".join(selected(ALL, "level_zero", {k: v for k, v in variables.items() if v is not None}))


@pytest.mark.parametrize("hierarchy", [None, "FLAT", "COMBINED"])
@pytest.mark.parametrize(
    ("mask", "ids"),
    [(None, "xxyzz"), ("", "xxyzz"), ("1", "x"), ("4,2", "yz"), ("0,1,1", "xx"), ("9,3", "z"), ("0.1", "")],
)
def test_a_flat_mask_counts_tiles(hierarchy, mask, ids):
    assert level_zero(mask, hierarchy) == ids


@pytest.mark.parametrize(
    ("mask", "ids"),
    [(None, "xyz"), ("1", "y"), ("2.1,0", "xz"), ("0.0,0.1", "x"), ("1.0", "y"), ("0.2,3,x,2", "z")],
)
def test_a_composite_mask_names_cards_and_their_tiles(mask, ids):
    assert level_zero(mask, "COMPOSITE") == ids
