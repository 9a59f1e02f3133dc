//! What a run found.

use std::fmt;
use std::time::Duration;

/// How one case ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The backend keeps the promise.
    Passed,
    /// It does not, for this cause.
    Failed(String),
    /// The promise could not be checked, for this reason.
    Unsupported(String),
}

/// One case of a [`Report`]. It prints as a line of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Case {
    /// Its group and its promise, as in `ordering::read_waits_for_a_write`.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
    /// How long it took.
    pub duration: Duration,
}

/// The outcome of every case that was run. It prints as a line for each, then the [summary](Self::summary).
#[derive(Debug, Clone)]
#[must_use = "a report may hold failures; see `assert_passed`"]
pub struct Report {
    pub(crate) subject: String,
    pub(crate) cases: Vec<Case>,
}

impl Report {
    /// The cases, in the order in which they ran.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// Whether there was at least one case, and none failed.
    pub fn passed(&self) -> bool {
        !self.cases.is_empty() && self.count(|outcome| matches!(outcome, Outcome::Failed(_))) == 0
    }

    /// Panics with the whole report unless it [passed](Self::passed).
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.passed(), "the backend does not conform\n{self}");
    }

    /// One line with the device and the counts.
    pub fn summary(&self) -> String {
        if self.cases.is_empty() {
            return format!("{}: no case matches the filter", self.subject);
        }
        format!(
            "{}: {} passed, {} failed, {} unsupported in {:.1} s",
            self.subject,
            self.count(|outcome| *outcome == Outcome::Passed),
            self.count(|outcome| matches!(outcome, Outcome::Failed(_))),
            self.count(|outcome| matches!(outcome, Outcome::Unsupported(_))),
            self.cases.iter().map(|case| case.duration).sum::<Duration>().as_secs_f64(),
        )
    }

    fn count(&self, counted: impl Fn(&Outcome) -> bool) -> usize {
        self.cases.iter().filter(|case| counted(&case.outcome)).count()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, detail) = match &self.outcome {
            Outcome::Passed => ("passed", ""),
            Outcome::Failed(cause) => ("FAILED", cause.as_str()),
            Outcome::Unsupported(reason) => ("unsupported", reason.as_str()),
        };
        write!(f, "{word:<12} {}", self.name)?;
        detail.lines().try_for_each(|line| write!(f, "\n{:<14} {line}", ""))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cases.iter().try_for_each(|case| writeln!(f, "{case}"))?;
        f.write_str(&self.summary())
    }
}
