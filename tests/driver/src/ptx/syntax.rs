//! The tokens of PTX, and the operands and declarations that are made of them.

use super::float::{Format, Rounding};
use super::opcode::{Space, Type};
use crate::error::{Result, require, violation};

#[derive(Clone)]
pub struct Tokens<'a> {
    text: &'a str,
    pub position: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(i64),
    Single(u32),
    Double(f64),
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A register, a variable or a label, and what is added to it.
    Name(&'a str, i64),
    Literal(Literal),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    WithPredicate(&'a str, &'a str),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `[base + offset]`
    Address(Box<Operand<'a>>),
}

/// A variable in memory, or a kernel's parameter.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    pub element: Type,
    pub alignment: u64,
    /// It is zero for an array of no stated length, which is how dynamic shared memory is declared.
    pub bytes: u64,
    /// Where its initial values are in the text.
    pub initializer: Option<usize>,
}

impl Literal {
    pub fn bits(self, ty: Type) -> u64 {
        match (self, ty) {
            (Self::Integer(value), Type::Predicate) => u64::from(value != 0),
            (Self::Integer(value), Type::Float(format)) => format.encode(value as f64, Rounding::Nearest),
            (Self::Integer(value), _) => value as u64,
            (Self::Single(bits), Type::Float(Format::F64)) => f64::from(f32::from_bits(bits)).to_bits(),
            (Self::Single(bits), _) => bits.into(),
            (Self::Double(value), Type::Float(format)) => format.encode(value, Rounding::Nearest),
            (Self::Double(value), _) => value.to_bits(),
        }
    }

    fn parse(word: &str) -> Option<Self> {
        let integer = |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
        Some(match word.split_at_checked(2) {
            Some(("0f" | "0F", digits)) => Self::Single(integer(digits, 16)? as u32),
            Some(("0d" | "0D", digits)) => Self::Double(f64::from_bits(integer(digits, 16)?)),
            Some(("0x" | "0X", digits)) => Self::Integer(integer(digits, 16)? as i64),
            Some(("0b" | "0B", digits)) => Self::Integer(integer(digits, 2)? as i64),
            _ if word.contains('.') => Self::Double(word.parse().ok()?),
            _ => Self::Integer(integer(word, if word.starts_with('0') { 8 } else { 10 })? as i64),
        })
    }
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str, position: usize) -> Self {
        Self { text, position }
    }

    fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    /// Moves past the next `end`, or to the end of the text.
    pub fn skip_past(&mut self, end: &str) {
        self.position += self.rest().find(end).map_or(self.rest().len(), |at| at + end.len());
    }

    pub fn skip_space(&mut self) {
        loop {
            self.position = self.text.len() - self.rest().trim_ascii_start().len();
            match self.rest().as_bytes() {
                [b'/', b'/', ..] => self.skip_past("\n"),
                [b'/', b'*', ..] => self.skip_past("*/"),
                _ => return,
            }
        }
    }

    /// Moves past the next pair of braces, much faster than reading its tokens would.
    pub fn skip_body(&mut self) -> Result {
        let mut depth = 0;
        while let Some(at) = self.rest().bytes().position(|byte| matches!(byte, b'{' | b'}' | b'/')) {
            self.position += at;
            match self.next() {
                "{" => depth += 1,
                "}" if depth == 1 => return Ok(()),
                "}" => depth -= 1,
                _ => {}
            }
        }
        Err(violation!(InvalidPtx, "a body has no closing brace"))
    }

    /// A word with its dots, or one other character. It is empty at the end of the text.
    pub fn next(&mut self) -> &'a str {
        self.skip_space();
        let rest = self.rest();
        let mut len = 0;
        loop {
            len += match rest.as_bytes()[len..] {
                [b':', b':', ..] => 2,
                [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => 1,
                _ => break,
            };
        }
        let token = &rest[..rest.ceil_char_boundary(len.max(1))];
        self.position += token.len();
        token
    }

    pub fn peek(&self) -> &'a str {
        self.clone().next()
    }

    pub fn eat(&mut self, punctuation: char) -> bool {
        self.skip_space();
        let found = self.rest().starts_with(punctuation);
        self.position += usize::from(found);
        found
    }

    pub fn expect(&mut self, punctuation: char) -> Result {
        require!(self.eat(punctuation), InvalidPtx, "expected `{punctuation}` before `{}`", self.peek());
        Ok(())
    }

    /// Items with commas between them, up to and including `end`.
    pub fn list<T>(&mut self, end: char, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(',')?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn literal(&mut self) -> Result<Literal> {
        let is_negative = self.eat('-');
        let word = self.next();
        Ok(match Literal::parse(word).ok_or_else(|| violation!(InvalidPtx, "`{word}` is not a number"))? {
            literal if !is_negative => literal,
            Literal::Integer(value) => Literal::Integer(value.wrapping_neg()),
            Literal::Single(bits) => Literal::Single(bits ^ 1 << 31),
            Literal::Double(value) => Literal::Double(-value),
        })
    }

    pub fn integer(&mut self) -> Result<i64> {
        match self.literal()? {
            Literal::Integer(value) => Ok(value),
            _ => Err(violation!(InvalidPtx, "expected an integer")),
        }
    }

    pub fn operand(&mut self) -> Result<Operand<'a>> {
        if self.eat('{') {
            return Ok(Operand::Vector(self.list('}', Self::operand)?));
        }
        if self.eat('[') {
            let address = self.operand()?;
            self.expect(']')?;
            return Ok(Operand::Address(Box::new(address)));
        }
        if self.eat('!') {
            return Ok(Operand::Not(self.next()));
        }
        if self.rest().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
            return Ok(Operand::Literal(self.literal()?));
        }
        let name = self.next();
        if self.eat('|') {
            return Ok(Operand::WithPredicate(name, self.next()));
        }
        Ok(Operand::Name(name, if self.eat('+') || self.peek() == "-" { self.integer()? } else { 0 }))
    }

    /// The rest of a declaration that starts with `space`, up to its closing punctuation.
    pub fn variable(&mut self, space: Space) -> Result<Variable> {
        let (mut alignment, mut element, mut count) = (0, None, 1);
        let name = loop {
            match self.next() {
                // After the type of a parameter, it is the alignment of what the parameter points to.
                ".align" if element.is_some() => _ = self.integer()?,
                ".align" => alignment = self.integer()? as u64,
                ".ptr" | ".global" | ".const" | ".shared" | ".local" => {}
                ".v2" => count = 2,
                ".v4" => count = 4,
                word => match word.strip_prefix('.') {
                    Some(ty) => element = Type::parse(ty),
                    None => break word,
                },
            }
        };
        let element = element.ok_or_else(|| violation!(InvalidPtx, "`{name}` has no known type"))?;
        let mut bytes = count * element.bytes();
        alignment = alignment.max(bytes);
        while self.eat('[') {
            bytes *= self.list(']', Self::integer)?.first().map_or(0, |&len| len as u64);
        }
        let initializer = self.eat('=').then_some(self.position);
        if initializer.is_some() {
            self.position += self.rest().find(';').unwrap_or(0);
        }
        Ok(Variable { name: name.to_owned(), space, element, alignment, bytes, initializer })
    }

    /// The bytes of an initializer.
    pub fn initial_bytes(&mut self, element: Type) -> Result<Vec<u8>> {
        if self.eat('{') {
            return Ok(self.list('}', |tokens| tokens.initial_bytes(element))?.concat());
        }
        Ok(self.literal()?.bits(element).to_le_bytes()[..element.bytes() as usize].to_vec())
    }
}

/// The number and the text of the line around a position, for messages.
pub fn quote_line(text: &str, position: usize) -> String {
    let start = text[..position].rfind('\n').map_or(0, |at| at + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    format!("line {} `{}`", text[..start].lines().count() + 1, line.trim())
}
