import matplotlib.pyplot as plt
from matplotlib.layout_engine import ConstrainedLayoutEngine

from lymphoseg.reporting.formats import apply_plot_style, save_figure


def test_figure_is_laid_out_once_and_drawn_once_per_file(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda engine, figure: events.append("layout"))
    with plt.rc_context():
        apply_plot_style()
        figure, axes = plt.subplots()
        monkeypatch.setattr(axes, "draw", lambda renderer: events.append("draw"))
        save_figure(figure, tmp_path / "figure", "A caption.")
    plt.close(figure)
    assert events == ["layout", "draw", "draw"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["figure.pdf", "figure.png"]
