from mocodad.network.model import Network


def test_parameter_count_matches_paper():
    assert sum(parameter.numel() for parameter in Network().parameters()) == 142_294
