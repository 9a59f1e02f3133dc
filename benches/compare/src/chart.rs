//! The headline rows as an SVG chart.

use crate::measure::Row;
use crate::report::{Report, digits, figure};
use crate::rows::Group;

const WIDTH: f64 = 960.0;
const TOP: f64 = 84.0;
const PITCH: f64 = 24.0;
const STYLE: &str = "text{font:13px sans-serif;fill:#1f2328}.dim{fill:#656d76}.end{text-anchor:end}\
    .middle{text-anchor:middle}.title{font-size:16px;font-weight:600}";

/// Where a ratio of costs lies on the logarithmic axis of speed.
fn x(ratio: f64) -> f64 {
    (530.0 - 95.0 * ratio.log10()).clamp(480.0, 790.0).round()
}

fn text(x: f64, y: f64, class: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x}' y='{y}' class='{class}'>{words}</text>\n")
}

fn line(x: f64, top: f64, bottom: f64, colour: &str, width: u32) -> String {
    format!("<path d='M{x} {top}V{bottom}' stroke='{colour}' stroke-width='{width}'/>\n")
}

fn bar(row: &Row, y: f64) -> String {
    let (even, end, words) = (x(1.0), x(row.ratio[1]), y + 12.0);
    let (left, width) = (even.min(end), (end - even).abs().max(2.0));
    let colour = if row.misses() { "#d1620a" } else { "#2f6fde" };
    let figures = format!("{} / {}", figure(row.ours, row.unit), figure(row.theirs, row.unit));
    [
        text(12.0, words, "", &row.work),
        text(470.0, words, "dim end", &row.peer),
        format!("<rect x='{left}' y='{y}' width='{width}' height='15' fill='{colour}'/>\n"),
        row.target.map(|target| line(x(target), y - 2.0, y + 17.0, "#1f2328", 2)).unwrap_or_default(),
        text(left + width + 6.0, words, "", &format!("{}×", digits(1.0 / row.ratio[1]))),
        text(WIDTH - 12.0, words, "dim end", &figures),
    ]
    .concat()
}

pub fn draw(report: &Report) -> String {
    let shown =
        report.groups.iter().filter(|one| !matches!(one.group, Group::Sweep | Group::Scale | Group::Steady));
    let rows: Vec<_> = shown.flat_map(|group| &group.rows).filter(|row| row.target.is_some()).collect();
    let bottom = TOP + PITCH * rows.len() as f64;
    let height = bottom + 30.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}'>\n\
         <style>{STYLE}</style>\n<rect width='100%' height='100%' fill='#fff'/>\n"
    );
    svg += &text(
        12.0,
        26.0,
        "title",
        "The peer's cost ÷ anyaccel's: longer is better, and the black tick is the target",
    );
    svg += &text(12.0, 46.0, "dim", &report.machine);
    svg += &text(470.0, TOP - 12.0, "dim end", "peer");
    svg += &text(WIDTH - 12.0, TOP - 12.0, "dim end", "anyaccel / peer");
    for speed in [1.0, 10.0, 100.0] {
        svg += &line(x(1.0 / speed), TOP - 6.0, bottom, "#d0d7de", 1);
        svg += &text(x(1.0 / speed), bottom + 16.0, "dim middle", &format!("{speed}×"));
    }
    svg.extend((0..).zip(rows).map(|(index, row)| bar(row, TOP + PITCH * f64::from(index))));
    svg + "</svg>\n"
}
