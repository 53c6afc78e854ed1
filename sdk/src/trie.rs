use crate::token::{Token, allow, is_allowed};
use crate::vocabulary::Vocabulary;

/// The text tokens as a tree of their bytes, so that one refused byte rules out a whole branch.
///
/// Nodes lie in depth-first order, which makes a walk one forward pass over an array.
pub(crate) struct Trie {
    nodes: Vec<Node>,
    /// Tokens that have no node of their own, each paired with the token that has the same bytes.
    duplicates: Vec<(Token, Token)>,
    mask_words: usize,
}

struct Node {
    byte: u8,
    /// How many bytes come before this one.
    depth: u32,
    /// The first node that is not below this one.
    after: u32,
    /// The token that ends here. If none does, this is a spare bit past the mask, which saves a branch.
    token: Token,
}

impl Trie {
    pub(crate) fn new(vocabulary: &Vocabulary) -> Trie {
        let mask_words = vocabulary.size().div_ceil(32);
        let (mut nodes, mut duplicates) = (Vec::<Node>::new(), Vec::new());
        let (mut path, mut previous) = (Vec::new(), &[][..]);
        for token in vocabulary.starting_with(b"") {
            let text = vocabulary.bytes(token);
            let shared = text.iter().zip(previous).take_while(|(a, b)| a == b).count();
            path.truncate(shared);
            for (depth, &byte) in (0..).zip(text).skip(shared) {
                path.push(nodes.len());
                nodes.push(Node { byte, depth, after: 0, token: mask_words * 32 });
            }
            let after = nodes.len() as u32;
            path.iter().for_each(|&ancestor| nodes[ancestor].after = after);
            let last = &mut nodes[path[text.len() - 1]];
            if text == previous {
                duplicates.push((token, last.token));
            } else {
                last.token = token;
            }
            previous = text;
        }
        nodes.shrink_to_fit();
        Trie { nodes, duplicates, mask_words: mask_words as usize }
    }

    /// A mask of `extra` and of the tokens whose every byte `next` takes, starting from `root`.
    pub(crate) fn mask<S>(&self, root: &S, next: impl Fn(&S, u8) -> Option<S>, extra: &[Token]) -> Vec<u32> {
        let mut mask = vec![0; self.mask_words + 1];
        let mut path = Vec::new();
        let mut index = 0;
        while let Some(node) = self.nodes.get(index) {
            path.truncate(node.depth as usize);
            match next(path.last().unwrap_or(root), node.byte) {
                Some(state) => {
                    allow(&mut mask, node.token);
                    path.push(state);
                    index += 1;
                }
                None => index = node.after as usize,
            }
        }
        for &(duplicate, original) in &self.duplicates {
            if is_allowed(&mask, original) {
                allow(&mut mask, duplicate);
            }
        }
        extra.iter().for_each(|&token| allow(&mut mask, token));
        mask.truncate(self.mask_words);
        mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over three letters, short tokens are often empty, duplicates or prefixes of one another.
    #[test]
    fn a_walk_agrees_with_trying_each_token() {
        let mut seed = 1u32;
        let mut below = |bound: u32| {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (seed >> 16) % bound
        };
        for _ in 0..500 {
            let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
            for _ in 0..=below(100) {
                bytes.extend((0..below(5)).map(|_| below(3) as u8));
                offsets.push(bytes.len() as u32);
            }
            let vocabulary = Vocabulary::new(bytes, offsets, vec![], vec![0]);
            // A machine of four states, in which a move to a fifth is a refusal.
            let moves: Vec<_> = (0..12).map(|_| below(5)).collect();
            let next =
                |state: &u32, byte: u8| Some(moves[*state as usize * 3 + byte as usize]).filter(|&s| s < 4);

            let mask = Trie::new(&vocabulary).mask(&0, next, &[]);
            assert_eq!(mask.len() as u32, vocabulary.size().div_ceil(32));
            for token in 0..vocabulary.size() {
                let text = vocabulary.text(token);
                let fits = text.iter().try_fold(0, |state, &byte| next(&state, byte)).is_some();
                assert_eq!(is_allowed(&mask, token), fits && !text.is_empty());
            }
        }
    }
}
