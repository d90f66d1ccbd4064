//! What the charts are drawn with. Measures are in pixels.

pub const ACCENT: &str = "#0b62c4";
pub const MUTED: &str = "#b5b5b5";
const GRID: &str = "#e6e6e6";

/// Where a text lies from its point.
#[derive(Clone, Copy)]
pub enum Anchor {
    Start,
    Middle,
}

pub struct Svg(String);

impl Svg {
    /// It brings its own background, so that it reads the same on light and dark pages.
    pub fn new(width: f64, height: f64) -> Self {
        Self(format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"13\">\n\
             <rect width=\"{width}\" height=\"{height}\" rx=\"6\" fill=\"white\"/>\n"
        ))
    }

    pub fn text(&mut self, x: f64, y: f64, anchor: Anchor, words: &str) {
        let anchor = match anchor {
            Anchor::Start => "start",
            Anchor::Middle => "middle",
        };
        self.0 += &format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{words}</text>\n");
    }

    pub fn rectangle(&mut self, x: f64, y: f64, width: f64, height: f64, colour: &str) {
        self.0 +=
            &format!("<rect x=\"{x:.1}\" y=\"{y:.0}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{colour}\"/>\n");
    }

    /// An upright line of the grid, with its label below.
    pub fn gridline(&mut self, x: f64, top: f64, bottom: f64, label: &str) {
        self.rectangle(x, top, 1.0, bottom - top + 4.0, GRID);
        self.text(x, bottom + 20.0, Anchor::Middle, label);
    }

    pub fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}
