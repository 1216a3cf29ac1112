//! Says who keeps a channel's buffers, for the errors and log lines of those that starve.

use std::collections::BTreeMap;

use super::ring::{Holding, User};
use super::state::{Loan, State};

const NAMED_HOLDERS: usize = 5;
/// Naming a borrower takes a while, so a long list of loans is cut short.
const NAMED_LOANS: usize = 32;
const PYTHON_HINT: &str = ". In Python, an array or tensor that was made from a frame holds that \
    frame for as long as it lives";

impl State {
    /// Names those who keep the buffers from the writer, the greatest holders first.
    pub fn describe_holders(&self) -> String {
        let mut loans = BTreeMap::<_, usize>::new();
        for Loan::Local(name) | Loan::Remote { name, .. } in self.loans.values().take(NAMED_LOANS) {
            *loans.entry(name()).or_default() += 1;
        }
        let mut holdings: Vec<_> = self.ring.holdings().collect();
        holdings.sort_by_key(|it| std::cmp::Reverse(it.held as usize + it.waiting));
        let more = (loans.len() + holdings.len()).saturating_sub(NAMED_HOLDERS);
        let loans = loans.iter().map(|(name, count)| format!("{name} has {count} on loan"));
        let named: Vec<_> =
            holdings.iter().map(describe).chain(loans).take(NAMED_HOLDERS).collect();
        let mut text = format!("of the channel's {} buffers, ", self.ring.capacity());
        text += &if named.is_empty() {
            "a new subscriber is trying one".into()
        } else {
            named.join("; ")
        };
        if more > 0 {
            text += &format!("; and {more} more hold some");
        }
        with_hint(text)
    }

    /// Why a subscriber can get no frame, if that is not just for lack of a publisher.
    pub fn explain(&self, user: User) -> Option<String> {
        let own = self.ring.holding(user).filter(|it| Some(it.held) >= it.max_held);
        let own = own.map(|it| {
            let remedy = "release a frame, or subscribe with a larger max_held";
            with_hint(format!(
                "{}, which is its max_held: {remedy}",
                describe(&Holding { waiting: 0, ..it })
            ))
        });
        let is_full = self.ring.free() == 0 && self.borrowers.first().is_some();
        own.or_else(|| {
            is_full
                .then(|| format!("the publisher waits for a buffer: {}", self.describe_holders()))
        })
    }
}

fn describe(holding: &Holding<'_>) -> String {
    let Holding { name, held, waiting, max_held } = holding;
    let who = if max_held.is_some() { "the subscriber" } else { "the former subscriber" };
    let behind =
        if *waiting > 0 { format!(" and has {waiting} more waiting") } else { String::new() };
    format!("{who} {name} holds {held}{behind}")
}

fn with_hint(text: String) -> String {
    if text.contains("python (OS pid") { text + PYTHON_HINT } else { text }
}
