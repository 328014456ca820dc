"""The advice with which `ab -m` ends, on the scripted GPU."""

MODEL = ("-m", "tiny-folded")
SET_MATVEC = "To turn off what loses on this card, set GGML_CUDA_MATVEC_LEGACY=1."


def test_a_model_that_gains_needs_no_toggle(rig):
    rig.script(gains={"matvec": 1.5})
    assert rig.ab(*MODEL) == 0
    assert rig.out.splitlines()[-2:] == [
        "With the patches, tiny-folded is faster in tg8 1.50x, pp8 1.50x.",
        "No patch was seen to lose, so set no toggle.",
    ]


def test_a_loss_leads_to_its_toggle(rig):
    rig.script(gains={"matvec": 0.5, "prep": 1.25})
    assert rig.ab(*MODEL, "--rows", "tg") == 1
    assert "tiny-folded is slower in tg8 0.6" in rig.out
    assert rig.follow("try each of matvec, prep alone, as in: ") == 1
    assert SET_MATVEC in rig.out


def test_shares_show_a_patch_that_loses_within_a_gain(rig):
    rig.script(gains={"matvec": 0.8, "prep": 2})
    assert rig.ab(*MODEL, "--shares", "--rows", "tg") == 0
    assert rig.out.splitlines()[-2:] == ["With the patches, tiny-folded is faster in tg8 1.60x.", SET_MATVEC]


def test_there_is_no_advice_without_a_verdict_or_a_model(rig):
    rig.script(gains={"matvec": 1.5})
    rig.ab(*MODEL, "--unchecked", "--rows", "tg")
    assert rig.out.endswith("No advice for tiny-folded: none of its rows has a verdict.\n")
    assert rig.ab("--rows", "tg", output="other.json") == 0
    assert "With the patches" not in rig.out
