//! Reads a pickle as data.
//!
//! A pickle is a program for a stack machine, and Python runs whatever functions it names. This machine runs
//! none: it notes each call with its arguments, and refuses a name that its caller does not know. Objects refer
//! to each other by index, so the memo never copies one, and nothing recurses however deep they are nested.

use std::collections::HashMap;
use std::io::{self, BufRead, ErrorKind, Read};

/// A tensor takes about 35 instructions, so one file may have some 30,000. An instruction makes at most one
/// object, which bounds the memory.
const MAX_INSTRUCTIONS: usize = 1 << 20;
const MAX_PICKLE_BYTES: u64 = 8 << 20;

/// No name or key is longer. Longer text is skipped.
const MAX_TEXT_BYTES: u64 = 256;

const CUT_SHORT: &str = "the pickle is cut short";
const MALFORMED: &str = "the pickle is malformed";

/// The instructions of protocols 2 to 5 that plain data needs, as Python's `pickle` names them.
mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

/// An object's index in its [`Pickle`].
#[derive(Clone, Copy)]
pub(super) struct Id(u32);

/// What a pickle can hold. `G` stands for the functions and classes that the caller knows.
pub(super) enum Object<G> {
    None,
    Int(i128),
    Text(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values, in turn.
    Dict(Vec<Id>),
    /// The class `collections.OrderedDict`, whose instances become a [`Object::Dict`].
    OrderedDictClass,
    Global(G),
    /// A call that Python would make, and the tuple of its arguments.
    Call(G, Id),
    /// Something that is stored outside the pickle, and the value that identifies it.
    Persistent(Id),
    /// A value that no caller needs, such as a float, a flag or bytes.
    Other,
}

/// The objects of one pickle.
pub(super) struct Pickle<G> {
    objects: Vec<Object<G>>,
    /// The object that was pickled.
    pub root: Id,
}

impl<G: Copy> Pickle<G> {
    /// Reads one pickle, and nothing after it. `look_up` gets names such as `torch.FloatStorage`.
    pub fn read(input: impl BufRead, look_up: fn(&str) -> Option<G>) -> Result<Self, String> {
        let mut machine = Machine {
            input: input.take(MAX_PICKLE_BYTES),
            look_up,
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for _ in 0..MAX_INSTRUCTIONS {
            match machine.bytes()? {
                [opcode::STOP] => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                [opcode] => machine.run(opcode)?,
            }
        }
        Err(format!("the pickle has more than {MAX_INSTRUCTIONS} instructions"))
    }

    pub fn get(&self, id: Id) -> &Object<G> {
        &self.objects[id.0 as usize]
    }

    /// Every object, whether or not the root leads to it.
    pub fn objects(&self) -> &[Object<G>] {
        &self.objects
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(elements) = self.get(id) { Some(elements) } else { None }
    }

    pub fn int<T: TryFrom<i128>>(&self, id: Id) -> Option<T> {
        if let Object::Int(number) = *self.get(id) { number.try_into().ok() } else { None }
    }

    pub fn global(&self, id: Id) -> Option<G> {
        if let Object::Global(global) = *self.get(id) { Some(global) } else { None }
    }
}

struct Machine<R, G> {
    input: io::Take<R>,
    look_up: fn(&str) -> Option<G>,
    objects: Vec<Object<G>>,
    stack: Vec<Id>,
    /// The height of the stack at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead, G: Copy> Machine<R, G> {
    fn run(&mut self, opcode: u8) -> Result<(), String> {
        if let Some(object) = self.make_object(opcode)? {
            self.stack.push(Id(self.objects.len() as u32));
            self.objects.push(object);
            return Ok(());
        }
        match opcode {
            opcode::PROTO => self.skip(1)?,
            opcode::FRAME => self.skip(8)?,
            opcode::MARK => self.marks.push(self.stack.len()),
            opcode::BINPUT | opcode::LONG_BINPUT => {
                let key = self.unsigned(if opcode == opcode::BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            opcode::MEMOIZE => _ = self.memo.insert(self.memo.len() as u64, self.top()?),
            opcode::BINGET | opcode::LONG_BINGET => {
                let key = self.unsigned(if opcode == opcode::BINGET { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(MALFORMED)?);
            }
            opcode::APPEND => self.pop_last(1).and_then(|items| self.add_to_top(items))?,
            opcode::SETITEM => self.pop_last(2).and_then(|items| self.add_to_top(items))?,
            opcode::APPENDS | opcode::SETITEMS => {
                self.pop_to_mark().and_then(|items| self.add_to_top(items))?;
            }
            // This sets an object's attributes, of which a state dict has only `_metadata`.
            opcode::BUILD => _ = self.pop()?,
            _ => {
                return Err(format!(
                    "the pickle has the instruction {opcode:#04x}, which no state dict needs"
                ));
            }
        }
        Ok(())
    }

    /// Runs an instruction that makes an object, or returns `None` for any other.
    fn make_object(&mut self, opcode: u8) -> Result<Option<Object<G>>, String> {
        Ok(Some(match opcode {
            opcode::NONE => Object::None,
            opcode::NEWTRUE | opcode::NEWFALSE => Object::Other,
            opcode::BINFLOAT => self.skip(8).map(|()| Object::Other)?,
            opcode::BININT => Object::Int(i32::from_le_bytes(self.bytes()?).into()),
            opcode::BININT1 => Object::Int(self.unsigned(1)?.into()),
            opcode::BININT2 => Object::Int(self.unsigned(2)?.into()),
            opcode::LONG1 => self.long()?,
            opcode::SHORT_BINSTRING | opcode::SHORT_BINUNICODE => self.text(1)?,
            opcode::BINSTRING | opcode::BINUNICODE => self.text(4)?,
            opcode::SHORT_BINBYTES => self.text(1).map(|_| Object::Other)?,
            opcode::BINBYTES => self.text(4).map(|_| Object::Other)?,
            opcode::EMPTY_TUPLE | opcode::EMPTY_LIST => Object::Sequence(Vec::new()),
            opcode::TUPLE1..=opcode::TUPLE3 => {
                Object::Sequence(self.pop_last(usize::from(opcode - opcode::TUPLE1) + 1)?)
            }
            opcode::TUPLE => Object::Sequence(self.pop_to_mark()?),
            opcode::EMPTY_DICT => Object::Dict(Vec::new()),
            opcode::BINPERSID => Object::Persistent(self.pop()?),
            opcode::GLOBAL => self.dotted_name().and_then(|name| self.global(&name))?,
            opcode::INST => return Err(refusal(&self.dotted_name()?)),
            opcode::STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                match [module, name].map(|id| &self.objects[id.0 as usize]) {
                    [Object::Text(module), Object::Text(name)] => self.global(&format!("{module}.{name}"))?,
                    _ => return Err(MALFORMED.to_owned()),
                }
            }
            opcode::REDUCE => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match *self.object(function) {
                    Object::Global(function) => Object::Call(function, arguments),
                    Object::OrderedDictClass => Object::Dict(self.initial_items(arguments).ok_or(MALFORMED)?),
                    _ => return Err(MALFORMED.to_owned()),
                }
            }
            _ => return Ok(None),
        }))
    }

    fn global(&self, name: &str) -> Result<Object<G>, String> {
        match name {
            "collections.OrderedDict" => Ok(Object::OrderedDictClass),
            _ => (self.look_up)(name).map(Object::Global).ok_or_else(|| refusal(name)),
        }
    }

    /// Python 3 makes an empty `OrderedDict` and then fills it, but Python 2 passes it a list of pairs.
    fn initial_items(&mut self, arguments: Id) -> Option<Vec<Id>> {
        let Object::Sequence(arguments) = self.object(arguments) else { return None };
        let Some(&pairs) = arguments.first() else { return Some(Vec::new()) };
        let Object::Sequence(pairs) = self.object(pairs) else { return None };
        let mut items = Vec::new();
        // The list is emptied, or else a few instructions could have it copied again and again.
        for pair in std::mem::take(pairs) {
            match self.object(pair) {
                Object::Sequence(pair) if pair.len() == 2 => items.extend_from_slice(pair),
                _ => return None,
            }
        }
        Some(items)
    }

    fn add_to_top(&mut self, items: Vec<Id>) -> Result<(), String> {
        match self.object(self.top()?) {
            Object::Sequence(elements) => elements.extend(items),
            Object::Dict(entries) if items.len().is_multiple_of(2) => entries.extend(items),
            _ => return Err(MALFORMED.to_owned()),
        }
        Ok(())
    }

    fn object(&mut self, id: Id) -> &mut Object<G> {
        &mut self.objects[id.0 as usize]
    }

    fn top(&self) -> Result<Id, String> {
        Ok(*self.stack.last().ok_or(MALFORMED)?)
    }

    fn pop(&mut self) -> Result<Id, String> {
        Ok(self.stack.pop().ok_or(MALFORMED)?)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, String> {
        let height = self.stack.len().checked_sub(count).ok_or(MALFORMED)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, String> {
        let count = self.marks.pop().and_then(|height| self.stack.len().checked_sub(height));
        self.pop_last(count.ok_or(MALFORMED)?)
    }

    /// A module and a name in it, each on a line of its own.
    fn dotted_name(&mut self) -> Result<String, String> {
        let mut line = || {
            let mut line = Vec::new();
            let read = self.input.by_ref().take(MAX_TEXT_BYTES).read_until(b'\n', &mut line);
            read.map_err(|cause| cause.to_string())?;
            Ok::<_, String>(String::from_utf8_lossy(line.strip_suffix(b"\n").ok_or(MALFORMED)?).into_owned())
        };
        Ok(format!("{}.{}", line()?, line()?))
    }

    /// Text that follows its length, which takes `length_bytes`.
    fn text(&mut self, length_bytes: usize) -> Result<Object<G>, String> {
        let size_bytes = self.unsigned(length_bytes)?;
        if size_bytes > MAX_TEXT_BYTES {
            return self.skip(size_bytes).map(|()| Object::Other);
        }
        let mut bytes = vec![0; size_bytes as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).map_or(Object::Other, Object::Text))
    }

    /// An integer in two's complement, which follows its length.
    fn long(&mut self) -> Result<Object<G>, String> {
        let (size_bytes, mut bytes) = (self.unsigned(1)?, [0; size_of::<i128>()]);
        let Some((digits, padding)) = bytes.split_at_mut_checked(size_bytes as usize) else {
            return self.skip(size_bytes).map(|()| Object::Other);
        };
        self.fill(digits)?;
        if digits.last().is_some_and(|&highest| highest >= 0x80) {
            padding.fill(0xff);
        }
        Ok(Object::Int(i128::from_le_bytes(bytes)))
    }

    fn unsigned(&mut self, size_bytes: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..size_bytes]).map(|()| u64::from_le_bytes(bytes))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// If the input ends here, the next instruction finds that out.
    fn skip(&mut self, size_bytes: u64) -> Result<(), String> {
        let skipped = io::copy(&mut self.input.by_ref().take(size_bytes), &mut io::sink());
        skipped.map(drop).map_err(|cause| cause.to_string())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), String> {
        self.input.read_exact(bytes).map_err(|cause| match cause.kind() {
            _ if self.input.limit() == 0 => format!("the pickle takes more than {MAX_PICKLE_BYTES} bytes"),
            ErrorKind::UnexpectedEof => CUT_SHORT.to_owned(),
            _ => cause.to_string(),
        })
    }
}

fn refusal(name: &str) -> String {
    format!(
        "the pickle would run {name:?}, and a checkpoint's code is never run; only a state dict of plain tensors \
         is read"
    )
}
