//! Which candidates to time next. There can be thousands, and each must be compiled, so after the likeliest it goes
//! on with those nearest to the best so far. It knows configs only as named fields.

use std::collections::{HashMap, HashSet};

use hip_ep_compiler::plan::Config;

pub const BATCH: usize = 12;

pub struct Search {
    /// Likeliest first.
    untried: Vec<Config>,
    /// Where to look next. Absent before the first batch.
    center: Option<Config>,
}

/// The fields in which two configs differ.
fn differences<'a>(a: &'a Config, b: &'a Config) -> Vec<&'a str> {
    let only_b = b.keys().filter(|name| !a.contains_key(*name));
    a.iter()
        .filter(|(name, value)| b.get(*name) != Some(value))
        .map(|(name, _)| name)
        .chain(only_b)
        .map(String::as_str)
        .collect()
}

impl Search {
    /// A third of the first batch goes to the likeliest of `hints`, and a third to small changes of the incumbent.
    pub fn new(mut candidates: Vec<Config>, incumbent: &Config, hints: &[Config]) -> Search {
        candidates.retain(|config| config != incumbent);
        let hinted: Vec<Config> = candidates.extract_if(.., |config| hints.contains(config)).take(BATCH / 3).collect();
        let mut changed = HashSet::new();
        let is_new_change = |config: &mut Config| match differences(incumbent, config)[..] {
            [field] => changed.insert(field.to_owned()),
            _ => false,
        };
        let near: Vec<Config> = candidates.extract_if(.., is_new_change).take(BATCH / 3).collect();
        candidates.splice(..0, hinted.into_iter().chain(near));
        Search { untried: candidates, center: None }
    }

    pub fn is_exhausted(&self) -> bool {
        self.untried.is_empty()
    }

    pub fn next_batch(&mut self) -> Vec<Config> {
        let mut order: Vec<(usize, usize)> = (0..self.untried.len()).map(|rank| (0, rank)).collect();
        if let Some(center) = &self.center {
            // Each way to differ gets its first try before any gets its third.
            let mut tries: HashMap<Vec<&str>, usize> = HashMap::new();
            for (distance, rank) in &mut order {
                let fields = differences(center, &self.untried[*rank]);
                let count = fields.len();
                let earlier = tries.entry(fields).or_default();
                (*distance, *earlier) = (3 * count + *earlier, *earlier + 1);
            }
            order.sort_unstable();
        }
        let mut ranks: Vec<usize> = order.into_iter().take(BATCH).map(|(_, rank)| rank).collect();
        ranks.sort_unstable();
        let mut batch: Vec<Config> = ranks.into_iter().rev().map(|rank| self.untried.remove(rank)).collect();
        batch.reverse();
        batch
    }

    /// Takes in those of a batch that beat `incumbent`, fastest first. Small changes that each helped are tried together.
    pub fn learn(&mut self, incumbent: &Config, faster: &[&Config]) {
        let mut center = faster.first().map_or(incumbent, |best| best).clone();
        if differences(incumbent, &center).len() <= 2 {
            for other in faster {
                if let [field] = differences(incumbent, other)[..]
                    && center.get(field) == incumbent.get(field)
                {
                    // A flag that is off is absent.
                    center.remove(field);
                    center.extend(other.get(field).map(|value| (field.to_owned(), value.clone())));
                }
            }
        }
        self.center = Some(center);
    }
}

#[test]
fn it_finds_the_best_of_a_thousand_in_a_few_batches() {
    let config = |number: i64| -> Config {
        [("a", number % 6), ("b", number / 6 % 6), ("c", number / 36 % 6), ("d", number / 216)]
            .map(|(name, value)| (name.to_owned(), value.into()))
            .into_iter()
            .collect()
    };
    let time = |config: &Config| config.values().map(|value| (value.as_i64().unwrap() - 3).pow(2)).sum::<i64>();
    let (mut best, mut tried) = (config(0), Vec::new());
    let mut search = Search::new((0..1296).map(config).collect(), &best, &[]);
    for _ in 0..7 {
        let batch = search.next_batch();
        let mut faster: Vec<&Config> = batch.iter().filter(|config| time(config) < time(&best)).collect();
        faster.sort_by_key(|config| time(config));
        search.learn(&best, &faster);
        best = faster.first().map_or(best, |&config| config.clone());
        assert!(batch.iter().all(|config| !tried.contains(config)));
        tried.extend(batch);
    }
    assert_eq!(time(&best), 0);
}
