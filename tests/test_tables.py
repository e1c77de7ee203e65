from kerasrecipes.system.csv_io import format_table


def test_columns_align_by_display_width_and_keep_numeric_text():
    rows = [("class", "train"), ("猫", "1,200"), ("007", "1e3"), ("more", "")]
    assert format_table(rows, "right").splitlines() == ["class  train", "猫     1,200", "007      1e3", "more"]
