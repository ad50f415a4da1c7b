import pytest

from findling.stages.annotations.truth import read_predictions
from findling.storage_schemas.errors import UsageError

HEADER = "image,x0,y0,x1,y1\n"


@pytest.fixture
def parsed(tmp_path):
    def parse(text):
        (tmp_path / "boxes.csv").write_text(text)
        images, _ = read_predictions(tmp_path / "boxes.csv", ())
        return {image.key: (image.boxes.tolist(), image.scores.tolist()) for image in images}

    return parse


@pytest.mark.parametrize(
    "text",
    [
        "image,x0,y0,x1,y1,score\na.jpg,1,2,30.5,40,0.5\n",
        "Boxes, March\n\nImage;X0;Y0;X1;Y1;Score;\r\n;;;;;;\r\na.jpg;1;2;30,5;40;0,5;\r\n",
        "key\tx1\ty1\tx2\ty2\tconf\na.jpg\t1\t2\t30.5\t40\t50%",
        'File name, width, xmin, ymin, xmax, ymax, score\n"a.jpg", 9, 1, 2, 30.5, 40, .5',
        ",path,score,x (px),y (px),w (px),h (px)\n0,a.jpg,5e-1,1,2,29.5,38\n",
        "```\nimage,x0,y0,x1,y1,score\na.jpg,1,2,30.5,40,0.5\nTotal,1,2,30.5,40,0.5\n```",
    ],
)
def test_tables_as_people_save_them(parsed, text):
    assert parsed(text) == {"a.jpg": ([[1, 2, 30.5, 40]], [0.5])}


def test_rows_rank_by_score_then_order_and_a_missing_score_is_one(parsed):
    rows = "a,1,1,9,9,0.5\nb,,,,\na,2,2,9,9,\na,3,3,9,9,0.5\n"
    assert parsed("image,x0,y0,x1,y1,score\n" + rows) == {
        "a": ([[2, 2, 9, 9], [1, 1, 9, 9], [3, 3, 9, 9]], [1, 0.5, 0.5]),
        "b": ([], []),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,1,2,3,4\n", "no header row"),
        (HEADER + "\na.jpg,1,2,x,4\n", "line 3: x1 is 'x', not a number"),
        (HEADER + "a.jpg,1,2,nan,4\n", "not a number"),
        (HEADER + "a.jpg,1,2,3\n", "y1 is '', not a number"),
        (HEADER + "a.jpg,1,2,3,5,4,5\n", "7 cells under 5 headings"),
        (HEADER + 'a.jpg,1,2,"1,234",4\n', "decimal or a thousands mark"),
        (HEADER + "a.jpg,50,50,10,10\n", "ends before it begins"),
        (HEADER + "a.jpg,0.1,0.1,0.5,0.5\n", "pixels, not fractions"),
        (HEADER + ",1,2,3,4\n", "no image name"),
    ],
)
def test_doubtful_tables_are_refused(parsed, text, cause):
    with pytest.raises(UsageError, match=cause):
        parsed(text)
