use super::*;

/// The first guesses after `reply`.
fn guesses(prediction: &[Token], prompt: &[Token], reply: &[Token]) -> Vec<DraftToken> {
    let tokens = [prompt, reply].concat();
    let mut drafter = Drafter::new(prediction, prompt, tokens.len());
    drafter.catch_up(&tokens);
    drafter.guesses(&tokens).take(4).collect()
}

fn draft(prediction: &[Token], prompt: &[Token], reply: &[Token]) -> Vec<Token> {
    guesses(prediction, prompt, reply).iter().map(|guess| guess.token).collect()
}

#[test]
fn the_longest_match_wins_over_the_latest() {
    let prompt = [1, 2, 3, 10, 11, 12, 13, 9, 2, 3, 20, 21];
    assert_eq!(draft(&[], &prompt, &[1, 2, 3]), [10, 11, 12, 13]);
    assert_eq!(draft(&[], &prompt, &[8, 2, 3]), [20, 21, 8, 2]);
    assert_eq!(draft(&[], &prompt, &[3, 77]), [0; 0]);
}

#[test]
fn a_repetition_goes_round_again() {
    assert_eq!(draft(&[], &[7, 1, 2, 1, 2], &[]), [1, 2, 1, 2]);
}

#[test]
fn a_prediction_is_used_from_its_first_token_to_its_last() {
    assert_eq!(draft(&[1, 2, 3, 4, 5], &[9, 9, 9], &[]), [1, 2, 3, 4]);
    assert_eq!(draft(&[1, 2, 3, 4, 5], &[9, 9, 9], &[1, 2, 3]), [4, 5]);
}

#[test]
fn a_prediction_is_picked_up_again_after_any_edit() {
    let prediction = Vec::from_iter(0..100);
    for (inserted, resumed) in [(&[200, 201][..], 10..11), (&[200], 11..12), (&[], 15..16), (&[], 70..72)] {
        let reply = [&prediction[..10], inserted, &prediction[resumed.clone()]].concat();
        assert_eq!(draft(&prediction, &[300], &reply), prediction[resumed.end..][..4]);
    }
}

#[test]
fn of_equal_matches_the_one_after_the_edit_wins() {
    let file = [&[50, 51, 60][..], &Vec::from_iter(0..12), &[50, 51, 61, 62, 63, 64, 50, 51, 70]].concat();
    let reply = [&Vec::from_iter(0..11)[..], &[99, 50, 51]].concat();
    assert_eq!(draft(&[], &file, &reply), [61, 62, 63, 64]);
}

#[test]
fn the_chance_of_a_guess_follows_the_sequences_own_record() {
    let chance = |followers: fn(Token) -> Token| {
        let reply =
            Vec::from_iter((0..20).flat_map(|nth| [100 + nth, 1, 2, followers(nth)]).chain([99, 1, 2]));
        guesses(&[], &[0], &reply)[0].chance
    };
    assert!(chance(|_| 3) > 0.8 && chance(|nth| 200 + nth) < 0.05);
}

#[test]
fn the_index_finds_matches_far_back_in_a_long_prompt() {
    let prompt = Vec::from_iter(0..100_000);
    assert_eq!(draft(&[], &prompt, &[5, 6]), [7, 8, 9, 10]);
}
