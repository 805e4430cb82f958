import io
from types import SimpleNamespace

from PIL import Image, ImageColor

from mocodad_service.alerts.motion_image import draw_motion
from mocodad_service.protocol.incidents import ReplayFrame
from tests.scenes import simulate_poses


def test_second_person_is_drawn_only_in_fight():
    def has_second_colour(is_fight):
        replay = [
            ReplayFrame(
                frame=number,
                time=number / 25,
                score=None,
                keypoints=pose.tolist(),
                other_keypoints=(pose + [60, 0, 0]).tolist() if is_fight and number > 9 else None,  # noqa: RUF005
            )
            for number, pose in enumerate(simulate_poses(2))
        ]
        image = Image.open(io.BytesIO(draw_motion(SimpleNamespace(start_frame=5), replay)))
        return ImageColor.getrgb("#fbbf24") in [colour for _, colour in image.getcolors(9999)]

    assert [has_second_colour(is_fight) for is_fight in (False, True)] == [False, True]
