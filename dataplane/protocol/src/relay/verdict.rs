//! Decides from the replicas' reports what each block of a chunk should hold, and who has that.
//!
//! A checksum that a replica knows settles the matter, however many copies differ. Copies are
//! counted only where no replica knows one: after a crash, after a migration, or when the file of
//! checksums is itself damaged.

use super::{LINKS_MAX, PerLink};
use crate::{AWAITED_SUM, BlockSums, Blocks, ChunkReport, NO_SUM, each_block};

/// How far a copy's age lets it be believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Age {
    /// The copy is current, or has the same stamp as one that is, or the same rank as the epoch's
    /// source.
    Newest,
    /// The copy is behind the source, but has every write that may have been answered.
    Sufficient,
    /// The copy had the source's rank when the epoch began, and so can break a tie that arose then.
    Level,
    /// The copy has all that the source of the last reconciliation had, and so can settle what that
    /// left open.
    Reconciled,
    /// The copy may only supply bytes that have the right checksum.
    Old,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Copy<'a> {
    pub link: usize,
    pub age: Age,
    /// The copy's stamp says zeros, so it can supply those whatever its disk holds.
    pub is_zeros: bool,
    /// After a crash: no write had begun on it beyond its rank.
    pub is_exact: bool,
    /// After a crash: its image may have been changed behind its back.
    pub is_changed: bool,
    pub report: &'a ChunkReport,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    /// The newest copies should be equal.
    Exact,
    /// The copies may differ by writes that were under way, and any of those values will do. The
    /// first copy is the source's.
    AfterCrash { majority: usize },
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Verdict {
    pub sums: BlockSums,
    /// The blocks that have a sum above.
    pub decided: Blocks,
    /// The blocks that rest on the word of one copy.
    pub unconfirmed: Blocks,
    /// The blocks that a crash left open, and that only a member which has returned since can read. It
    /// may have a write there that was never answered.
    pub newer: Blocks,
    /// The blocks that are undecided since copies differ which should be equal.
    pub disputed: Blocks,
    /// For each link, the blocks that are right on its disk.
    pub held: [Blocks; LINKS_MAX],
    /// For each link, the blocks that it can give to others.
    pub supplied: [Blocks; LINKS_MAX],
}

impl Verdict {
    /// The blocks that somebody can supply.
    pub(super) fn available(&self) -> Blocks {
        self.supplied.iter().fold(0, |all, blocks| all | blocks)
    }
}

/// One block of one copy.
#[derive(Clone, Copy, Debug)]
struct Block {
    age: Age,
    /// The checksum of its bytes, if they can be read and have no marker.
    found: Option<u32>,
    /// The checksum that it must have.
    known: Option<u32>,
    /// The checksum that it had when it was last saved.
    saved: Option<u32>,
    is_zeros: bool,
    is_exact: bool,
    is_changed: bool,
}

impl Block {
    fn of(Copy { age, report, is_exact, is_changed, .. }: Copy<'_>, index: usize) -> Self {
        let has = |blocks: Blocks| blocks >> index & 1 == 1;
        let (found, recorded) = (report.found[index].get(), report.recorded[index].get());
        // The checksum of markers says nothing about the data that they stand for.
        let is_of_markers = has(report.marked.get()) && found == recorded;
        Self {
            age,
            found: has(report.usable()).then_some(found),
            known: (has(report.known.get()) && !is_of_markers).then_some(recorded),
            saved: (recorded != NO_SUM).then_some(recorded),
            is_zeros: has(report.zeros.get()),
            is_exact,
            is_changed,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    Sure(u32),
    /// One more copy could change it.
    Unconfirmed(u32),
    Disputed,
    None,
}

/// The value with the highest score, the first among equals; and whether no other has that score.
fn best<S: Ord>(
    values: impl Iterator<Item = u32> + Clone,
    score: impl Fn(u32) -> S,
) -> Option<(u32, bool)> {
    let winner = values.clone().min_by_key(|&value| std::cmp::Reverse(score(value)))?;
    Some((winner, values.clone().all(|value| value == winner || score(value) < score(winner))))
}

fn count(blocks: &[Block], matches: impl Fn(&Block) -> bool) -> usize {
    blocks.iter().filter(|block| matches(block)).count()
}

/// The checksum that copies of this age know.
fn known_sum(blocks: &[Block], age: Age) -> Option<(u32, bool)> {
    let known = blocks.iter().filter(|block| block.age == age).filter_map(|block| block.known);
    best(known.clone(), |sum| {
        let is_held = blocks.iter().any(|block| block.found == Some(sum));
        (is_held, known.clone().filter(|&other| other == sum).count())
    })
}

fn choose_exactly(blocks: &[Block], is_unsummed: bool) -> Choice {
    if let Some((sum, is_clear)) = known_sum(blocks, Age::Newest) {
        return if is_clear { Choice::Sure(sum) } else { Choice::Disputed };
    }
    let newest = blocks.iter().filter(|block| block.age == Age::Newest);
    let is_awaited = newest.clone().all(|block| block.saved == Some(AWAITED_SUM));
    let is_level =
        |block: &&Block| block.age == Age::Level || (is_awaited && block.age == Age::Reconciled);
    let found = newest.filter_map(|block| block.found);
    let level = (blocks.iter().filter(is_level)).filter_map(|block| {
        block.found.filter(|&sum| block.known.is_none_or(|known| known == sum))
    });
    let level_votes = |sum| level.clone().filter(|&other| other == sum).count();
    let votes = |sum| (found.clone().filter(|&other| other == sum).count(), level_votes(sum));
    let returned = || best(level.clone().filter(|_| is_awaited), level_votes);
    match best(found.clone(), votes).or_else(returned) {
        Some((_, false)) => Choice::Disputed,
        Some((sum, _)) if found.clone().count() > 1 => Choice::Sure(sum),
        // One copy that has lost its checksums may have lost more.
        Some((sum, _)) if is_unsummed || found.count() == 0 => Choice::Unconfirmed(sum),
        _ => Choice::None,
    }
}

fn choose_among(blocks: &[Block], age: Age) -> Choice {
    let peers = blocks.iter().filter(|block| block.age == age);
    let voters = peers.clone().filter(|block| block.known.is_none() && block.found.is_some());
    if let Some((sum, _)) = known_sum(blocks, age) {
        // A copy that has lost a write beyond its rank does not take the others' bytes with it.
        let binds = blocks[0].known == Some(sum)
            || peers.clone().any(|block| block.is_exact && block.known == Some(sum));
        if binds
            || voters.clone().count() == 0
            || blocks.iter().any(|block| block.found == Some(sum))
        {
            return Choice::Sure(sum);
        }
    }
    let holders = |sum| voters.clone().filter(move |block| block.found == Some(sum));
    let is_as_saved = |sum| holders(sum).any(|block| block.saved == Some(sum));
    let support = |sum| (holders(sum).count(), holders(sum).any(|block| !block.is_changed));
    // Zeros are what an erased image or a lost first write leaves.
    let score = |sum| (support(sum), is_as_saved(sum), holders(sum).any(|block| !block.is_zeros));
    let Some((sum, _)) = best(voters.clone().filter_map(|block| block.found), score) else {
        return Choice::None;
    };
    let rivals = voters.clone().filter(|block| block.found != Some(sum));
    // A saved checksum settles nothing here: a copy that has lost its last write matches that too.
    let is_even = |rival: &Block| rival.is_exact && rival.found.map(support) == Some(support(sum));
    let is_backed = is_as_saved(sum) || count(blocks, |block| block.found == Some(sum)) > 1;
    if holders(sum).any(|block| block.is_exact) && rivals.clone().any(is_even) {
        Choice::Disputed
    } else if holders(sum).count() > 1 || (is_backed && rivals.count() == 0) {
        Choice::Sure(sum)
    } else {
        Choice::Unconfirmed(sum)
    }
}

fn choose_after_crash(blocks: &[Block], majority: usize) -> Choice {
    match (choose_among(blocks, Age::Newest), blocks[0].saved) {
        // If a majority still has what the source last saved, then the source's new bytes have
        // rotted or were never answered for.
        (Choice::Unconfirmed(_), Some(saved))
            if count(blocks, |block| block.found == Some(saved)) >= majority
                && blocks
                    .iter()
                    .any(|block| block.age == Age::Sufficient && block.found == Some(saved)) =>
        {
            Choice::Sure(saved)
        }
        (Choice::None, _) => choose_among(blocks, Age::Sufficient),
        (choice, _) => choice,
    }
}

/// `all` are the chunk's blocks.
pub(super) fn judge(copies: &[Copy<'_>], all: Blocks, rule: Rule) -> Verdict {
    let (mut verdict, first) = (Verdict::default(), copies[0].report);
    for index in each_block(all) {
        let blocks: PerLink<Block> = copies.iter().map(|&copy| Block::of(copy, index)).collect();
        let is_unsummed = |(copy, block): (&Copy<'_>, &Block)| {
            copy.age == Age::Newest && copy.report.is_unsummed == 1 && block.found.is_some()
        };
        let choice = match rule {
            Rule::Exact => choose_exactly(&blocks, copies.iter().zip(&blocks).any(is_unsummed)),
            Rule::AfterCrash { majority } => match choose_after_crash(&blocks, majority) {
                // A source's markers stay, and so do the sectors that have been written among them.
                Choice::None if first.marked.get() >> index & 1 == 1 => {
                    Choice::Unconfirmed(first.found[index].get())
                }
                choice => choice,
            },
        };
        verdict.disputed |= Blocks::from(choice == Choice::Disputed) << index;
        let (Choice::Sure(sum) | Choice::Unconfirmed(sum)) = choice else { continue };
        verdict.sums[index] = sum.into();
        verdict.decided |= 1 << index;
        verdict.unconfirmed |= Blocks::from(choice != Choice::Sure(sum)) << index;
        let is_open =
            |block: &Block| block.age != Age::Newest || block.known.or(block.found).is_none();
        let has_returned = matches!(rule, Rule::Exact) && blocks.iter().all(is_open);
        verdict.newer |= Blocks::from(has_returned) << index;
        for (copy, block) in copies.iter().zip(&blocks) {
            let is_held = block.found == Some(sum);
            let has_zeros = block.known == Some(sum) || (is_held && block.is_zeros);
            // With another checksum it would refuse those bytes for ever, so it is mended too.
            let is_refused =
                matches!(rule, Rule::Exact) && block.known.is_some_and(|known| known != sum);
            verdict.held[copy.link] |= Blocks::from(is_held && !is_refused) << index;
            verdict.supplied[copy.link] |=
                Blocks::from(if copy.is_zeros { has_zeros } else { is_held }) << index;
        }
    }
    if matches!(rule, Rule::Exact) {
        compare_hashes(copies, all, &mut verdict);
    }
    verdict
}

/// One change in four billion leaves a CRC32C as it was. Then the copies are counted by their hashes.
fn compare_hashes(copies: &[Copy<'_>], all: Blocks, verdict: &mut Verdict) {
    let is_whole = |copy: &&Copy<'_>| copy.age == Age::Newest && verdict.held[copy.link] == all;
    let whole: PerLink<&Copy<'_>> = copies.iter().filter(is_whole).collect();
    for copy in &whole {
        let equals = whole.iter().filter(|other| other.report.hash == copy.report.hash).count();
        if equals * 2 <= whole.len() {
            (verdict.held[copy.link], verdict.supplied[copy.link]) = (0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    const CRASH: Rule = Rule::AfterCrash { majority: 2 };

    /// A chunk of one block. `found` is `None` if that is unreadable.
    fn report(found: Option<u32>, recorded: u32, is_known: bool) -> ChunkReport {
        let mut report = ChunkReport::new_zeroed();
        (report.found[0], report.recorded[0]) = (found.unwrap_or(0).into(), recorded.into());
        report.hash[..4].copy_from_slice(&found.unwrap_or(0).to_le_bytes());
        report.known = u32::from(is_known).into();
        report.unreadable = u32::from(found.is_none()).into();
        report
    }

    /// The sum, and the links that hold it.
    fn decide(rule: Rule, copies: &[(Age, ChunkReport)]) -> Option<(u32, Vec<usize>)> {
        let mut listed = Vec::new();
        for (link, &(age, ref report)) in copies.iter().enumerate() {
            listed.push(Copy {
                link,
                age,
                is_zeros: false,
                is_exact: false,
                is_changed: false,
                report,
            });
        }
        let verdict = judge(&listed, 1, rule);
        let holders = (0..LINKS_MAX).filter(|&link| verdict.held[link] == 1).collect();
        (verdict.decided == 1).then_some((verdict.sums[0].get(), holders))
    }

    #[test]
    fn a_known_sum_beats_any_majority_and_an_old_copy_may_supply_it() {
        let rotten = (Age::Newest, report(Some(9), 5, true));
        let (good, old) =
            ((Age::Newest, report(Some(5), 5, true)), (Age::Old, report(Some(5), 4, false)));
        assert_eq!(decide(Rule::Exact, &[rotten, rotten, good]), Some((5, vec![2])));
        assert_eq!(decide(Rule::Exact, &[rotten, rotten, old]), Some((5, vec![2])));
        assert_eq!(
            decide(Rule::Exact, &[rotten, (Age::Old, report(Some(4), 4, true))]),
            Some((5, vec![]))
        );
    }

    #[test]
    fn without_sums_it_takes_two_copies_or_one_that_never_had_any() {
        let copy = |found| (Age::Newest, report(Some(found), NO_SUM, false));
        assert_eq!(decide(Rule::Exact, &[copy(9), copy(5), copy(5)]), Some((5, vec![1, 2])));
        assert_eq!(decide(Rule::Exact, &[copy(9), copy(5)]), None);
        assert_eq!(
            decide(Rule::Exact, &[copy(9), copy(5), (Age::Level, copy(5).1)]),
            Some((5, vec![1, 2]))
        );
        assert_eq!(decide(Rule::Exact, &[copy(5), (Age::Level, copy(5).1)]), None);
        assert_eq!(decide(Rule::Exact, &[copy(5), (Age::Old, copy(5).1)]), None);
        let migrated = (Age::Newest, ChunkReport { is_unsummed: 1, ..copy(5).1 });
        assert_eq!(decide(Rule::Exact, &[migrated]), Some((5, vec![0])));
        assert_eq!(decide(Rule::Exact, &[migrated, copy(9)]), None);
    }

    #[test]
    fn after_a_crash_one_older_copy_never_outweighs_the_source() {
        let copy = |age, found| (age, report(found, 4, false));
        let source = copy(Age::Newest, Some(9));
        assert_eq!(decide(CRASH, &[source, copy(Age::Sufficient, Some(4))]), Some((9, vec![0])));
        assert_eq!(decide(CRASH, &[source, copy(Age::Newest, Some(4))]), Some((4, vec![1])));
        let [new, old] = [Age::Newest, Age::Old].map(|age| copy(age, Some(5)));
        assert_eq!(decide(CRASH, &[source, new, new]), Some((5, vec![1, 2])));
        assert_eq!(decide(CRASH, &[source, old, old]), Some((9, vec![0])));
        let unchanged = copy(Age::Sufficient, Some(4));
        assert_eq!(decide(CRASH, &[source, unchanged, unchanged]), Some((4, vec![1, 2])));
        assert_eq!(decide(CRASH, &[copy(Age::Newest, None), old]), None);
        assert_eq!(decide(CRASH, &[copy(Age::Newest, None), unchanged]), Some((4, vec![1])));
    }

    #[test]
    fn a_change_that_keeps_its_crc_is_outvoted_by_the_hashes() {
        let good = (Age::Newest, report(Some(5), 5, true));
        let changed = (Age::Newest, ChunkReport { hash: [1; 16], ..good.1 });
        assert_eq!(decide(Rule::Exact, &[changed, good, good]), Some((5, vec![1, 2])));
        assert_eq!(decide(Rule::Exact, &[changed, good]), Some((5, vec![])));
    }
}
