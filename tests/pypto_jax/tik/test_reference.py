from docs import tik_reference


def test_the_reference_page_is_current():
    assert tik_reference.PAGE.read_text() == tik_reference.page(), "python -m docs.tik_reference"
