import pytest

import gpunorm as gn
from gpunorm.pp.feature_types import feature_types_of, type_to_embed
from tests.pp.test_reading import OTHERS, with_var


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"feature_types": [*OTHERS, "GEX"]},
            "antibodies guides peaks others hashtags others genes",
        ),
        ({"names": ["chr1:5-900", "chrX-5-900", "2:5-900", "GL0194.1-5-900"]}, "peaks " * 4),
        ({"names": ["IGHV3-30-2", "Contig_4_1234", "ACTB", "chr1_5_900"]}, "genes " * 3 + "peaks"),
        (
            {"names": ["CD4", "Hashtag_1", "HTO2", "SHTOX"], "feature_types": ["ADT"] * 4},
            "antibodies hashtags hashtags antibodies",
        ),
    ],
)
def test_types_are_known_from_var_or_names(columns, expected):
    assert list(feature_types_of(with_var(**columns))) == expected.split()


def test_the_type_to_embed():
    joint = with_var(feature_types=["ADT", "Peaks", "Gene Expression"])
    assert [type_to_embed(joint[:, :n]) for n in (1, 2, 3)] == ["antibodies", "peaks", "genes"]
    assert type_to_embed(joint, "Antibody Capture") == "antibodies"
    for wrong in "peaks", "Custom", ["ADT", "Peaks"]:
        with pytest.raises(gn.InputError, match="one type that the matrix has: 'antibodies'"):
            type_to_embed(joint[:, :1], wrong)
