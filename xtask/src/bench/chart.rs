//! The rates as an SVG bar chart.

use std::fmt::{self, Write};

use super::race::Row;

const WIDTH: f64 = 760.0;
const LINE: f64 = 24.0;
/// Where the bars begin, and the length of the longest.
const AXIS: f64 = 250.0;
const LONGEST: f64 = 420.0;

/// Rows that share a scale.
pub struct Panel {
    pub title: &'static str,
    pub rows: Vec<Row>,
}

pub fn svg(panels: &[Panel]) -> Result<String, fmt::Error> {
    let (mut body, mut y) = (String::new(), 0.0);
    for Panel { title, rows } in panels {
        y += 1.5 * LINE;
        writeln!(body, r#"<text x="16" y="{y}" font-weight="bold">{title}, events a second</text>"#)?;
        let scale = LONGEST / rows.iter().map(|row| row.per_second.high).fold(1.0, f64::max);
        for Row { name, per_second, .. } in rows {
            y += LINE;
            let [low, median, high] =
                [per_second.low, per_second.median, per_second.high].map(|it| AXIS + it * scale);
            let colour = if name.starts_with("optail") { "#1a7f64" } else { "#aab2bd" };
            let (middle, thousands) = (y - 4.0, per_second.median / 1000.0);
            writeln!(body, r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#, AXIS - 8.0)?;
            writeln!(
                body,
                r#"<path d="M{AXIS} {middle}H{median:.1}" stroke="{colour}" stroke-width="16"/>"#
            )?;
            writeln!(body, r#"<path d="M{low:.1} {middle}H{high:.1}" stroke="black"/>"#)?;
            writeln!(body, r#"<text x="{:.1}" y="{y}">{thousands:.0}k</text>"#, high + 8.0)?;
        }
    }
    let (note, height) = (y + 1.5 * LINE, y + 2.25 * LINE);
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{body}<text x="16" y="{note}" fill="dimgray">A bar is the median of the rounds, and a line their range.</text>
</svg>
"#
    ))
}
