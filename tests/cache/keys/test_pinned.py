"""Released values. If one changes, every cache in use misses: find the cause rather than updating it."""

import numpy as np

from tests.cache.graph.models import affine, every_feature, hash_of, parse, quantized, summary_of
from tests.cache.keys.specs import PROFILES, dense, spec


def test_graph_hashes():
    with_zero = parse("g () => (y) { y = Identity(w) }", w=np.zeros((0, 2), np.int64))
    assert hash_of(affine()) == "6e3a0769bd4a2d620315e702bc5007a789d8e2ace69218e8a6060cdb4378825f"
    assert hash_of(with_zero) == "ab58afcf58de34cdbb6a03fec582e4fc249af552b0390ffbea21a691224a7d36"
    assert hash_of(quantized()) == "bebdd86f8d0d724723df17d32982d31b3900789c7a3033154a2a8d130708ee9b"
    assert hash_of(every_feature()) == "50bac31e5734261aa6d157b5898a3d36086734e512b24f91e1ec11971fa4e204"


def test_name_digests():
    summary = summary_of(every_feature())
    assert summary.tensor_names == "4e58dcdbe36979a15557a58ad42a7742b338bf11dd54b4f504a0ec164caf6183"
    assert summary.node_names == "fc874c3926782937ccd96bd72bce3128d4b86525a7136f593ffb876bf4c6eddd"


def test_engine_key_with_no_options():
    assert spec(dense(1)).key == "f5bad661b264aac4382abd7c065b031d10137d726a318e658c7e0cc40b4351a4"


def test_engine_key_with_every_option():
    builder = {"optimization_level": 5, "workspace_mib": 512, "tf32": False, "sparsity": True}
    options = {"profiles": [*PROFILES, {"x": [16, 4]}], "builder": builder, "target": {"compute_capability": [120, 89]}}
    assert spec(dense(), options).key == "917bb38430773337906daee2a43358beee4cd3d847caa2ab1a34c5fcceb8c33d"


def test_keys_of_a_model_with_its_own_scales():
    resolved = spec(summary_of(quantized()))
    assert resolved.key == "b3dcee7669a5b150ed96bf7fdd3eb1506d9623657d6c8b862cf9b5a5257be578"
    assert resolved.calibration.key == "34f723f895db50f47a7d73337d90083f556562a7261eb2cb2d5f51e2cdbec32a"
