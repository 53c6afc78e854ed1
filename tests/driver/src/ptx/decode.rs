//! Turns a kernel's text into instructions, and its names into places in the register file.

use std::collections::HashMap;

use super::instructions;
use super::memory::{Address, Placed, window};
use super::module::Module;
use super::opcode::{Opcode, Space, Type, U64};
use super::registers::{Register, SINK, Word, ZERO};
use super::scalar::Scalar;
use super::syntax::{Operand, Tokens, Variable, quote_line};
use super::warp::{Action, Instruction};
use crate::address_space::AddressSpace;
use crate::error::{Result, require, violation};

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub parameter_bytes: Vec<usize>,
    pub static_shared_bytes: u64,
    /// The limit from `.maxntid`.
    pub max_threads: Option<u64>,
    /// The shape from `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    pub(super) code: Vec<Instruction>,
    pub(super) words: Word,
    pub(super) constants: HashMap<u32, Word>,
    pub(super) specials: Vec<(Special, Word)>,
    /// The parameters come first.
    pub(super) variables: Vec<Placed>,
}

/// A special register. The number is an axis.
#[derive(Clone, Copy)]
pub enum Special {
    Thread(usize),
    Block(usize),
    BlockSize(usize),
    GridSize(usize),
    DynamicSharedBytes,
    /// A function of the thread's number in its block.
    OfThread(fn(u32) -> u32),
}

impl Special {
    fn parse(name: &str) -> Option<Self> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
        Some(match name {
            "%tid" => Self::Thread(axis?),
            "%ctaid" => Self::Block(axis?),
            "%ntid" => Self::BlockSize(axis?),
            "%nctaid" => Self::GridSize(axis?),
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            "WARP_SZ" => Self::OfThread(|_| 32),
            "%laneid" => Self::OfThread(|thread| thread % 32),
            "%warpid" => Self::OfThread(|thread| thread / 32),
            "%lanemask_eq" => Self::OfThread(|thread| 1 << (thread % 32)),
            "%lanemask_ge" => Self::OfThread(|thread| !0 << (thread % 32)),
            "%lanemask_gt" => Self::OfThread(|thread| !1 << (thread % 32)),
            "%lanemask_lt" => Self::OfThread(|thread| !(!0 << (thread % 32))),
            "%lanemask_le" => Self::OfThread(|thread| !(!1 << (thread % 32))),
            _ => return None,
        })
    }
}

/// The registers that one pair of braces declares.
#[derive(Default)]
struct Scope<'a> {
    /// The type of each name, and the count if it is a family such as `%r<9>`.
    declared: HashMap<&'a str, (Type, Option<i64>)>,
    /// A register gets its place on first use, which keeps neighbours in the code close in memory.
    placed: HashMap<&'a str, Register>,
}

impl Scope<'_> {
    fn type_of(&self, name: &str) -> Option<Type> {
        if let Some(&(ty, None)) = self.declared.get(name) {
            return Some(ty);
        }
        let family = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let &(ty, count) = self.declared.get(family)?;
        (name[family.len()..].parse::<i64>().ok()? < count?).then_some(ty)
    }
}

pub struct Decoder<'a> {
    module: &'a Module,
    addresses: &'a AddressSpace,
    kernel: Kernel,
    scopes: Vec<Scope<'a>>,
    specials: HashMap<&'a str, Word>,
    /// The space and the address of each variable that has been declared or used.
    symbols: HashMap<String, (Space, u64)>,
    labels: HashMap<&'a str, usize>,
    /// Branches whose targets are filled in at the end.
    branches: Vec<(usize, &'a str)>,
    /// The guard and the position of the current statement.
    guard: Option<(Word, bool)>,
    position: usize,
}

pub fn decode(module: &Module, name: &str, position: usize, addresses: &AddressSpace) -> Result<Kernel> {
    let constants = HashMap::from([(0, ZERO)]);
    let mut decoder = Decoder {
        module,
        addresses,
        kernel: Kernel { name: name.to_owned(), words: SINK + 1, constants, ..Kernel::default() },
        scopes: Vec::new(),
        specials: HashMap::new(),
        symbols: HashMap::new(),
        labels: HashMap::new(),
        branches: Vec::new(),
        guard: None,
        position,
    };
    match decoder.entry(&mut Tokens::new(&module.text, position)) {
        Ok(()) => Ok(decoder.kernel),
        Err(error) => Err(error.within(quote_line(&module.text, decoder.position))),
    }
}

impl<'a> Decoder<'a> {
    fn entry(&mut self, tokens: &mut Tokens<'a>) -> Result {
        self.header(tokens)?;
        self.scopes.push(Scope::default());
        while !self.scopes.is_empty() {
            tokens.skip_space();
            (self.position, self.guard) = (tokens.position, None);
            self.statement(tokens)?;
        }
        self.emit(Action::Exit);
        for &(index, label) in &self.branches {
            self.position = self.kernel.code[index].position;
            let target =
                self.labels.get(label).ok_or_else(|| violation!(InvalidPtx, "unknown label `{label}`"))?;
            self.kernel.code[index].action = Action::Branch(*target);
        }
        Ok(())
    }

    fn header(&mut self, tokens: &mut Tokens<'a>) -> Result {
        if tokens.eat('(') {
            let parameters = tokens.list(')', |tokens| {
                require!(tokens.next() == ".param", InvalidPtx, "expected `.param`");
                tokens.variable(Space::Parameter)
            })?;
            for parameter in parameters {
                self.kernel.parameter_bytes.push(parameter.bytes as usize);
                self.place(&parameter)?;
            }
        }
        while !tokens.eat('{') {
            let directive = tokens.next();
            let mut shape = [1; 3];
            for size in &mut shape {
                *size = tokens.integer()? as u32;
                if !tokens.eat(',') {
                    break;
                }
            }
            match directive {
                ".maxntid" => self.kernel.max_threads = Some(shape.into_iter().map(u64::from).product()),
                ".reqntid" => self.kernel.required_block = Some(shape),
                ".minnctapersm" | ".maxnctapersm" | ".maxnreg" => {}
                _ => return Err(violation!(InvalidPtx, "unknown directive `{directive}`")),
            }
        }
        Ok(())
    }

    fn statement(&mut self, tokens: &mut Tokens<'a>) -> Result {
        match tokens.next() {
            "{" => self.scopes.push(Scope::default()),
            "}" => _ = self.scopes.pop(),
            ".pragma" => tokens.skip_past(";"),
            ".loc" => tokens.skip_past("\n"),
            word if word.starts_with(".reg") => {
                let ty = if word == ".reg" { tokens.next() } else { &word[".reg".len()..] };
                let ty = ty.strip_prefix('.').and_then(Type::parse);
                let ty = ty.ok_or_else(|| violation!(InvalidPtx, "unknown type of register"))?;
                let declared = tokens.list(';', |tokens| {
                    let name = tokens.next();
                    let count = if tokens.eat('<') { tokens.list('>', Tokens::integer)?.pop() } else { None };
                    Ok((name, (ty, count)))
                })?;
                self.scopes.last_mut().expect("a statement is in a scope").declared.extend(declared);
            }
            word if word.starts_with('.') => {
                let space = Space::parse(&word[1..]).filter(|&space| space != Space::Parameter);
                let space =
                    space.ok_or_else(|| violation!(InvalidPtx, "unknown directive `{word}` in a kernel"))?;
                self.place(&tokens.variable(space)?)?;
                tokens.expect(';')?;
            }
            "@" => {
                let wanted = !tokens.eat('!');
                self.guard = Some((self.register(tokens.next())?.low, wanted));
                self.instruction(tokens.next(), tokens)?;
            }
            label if tokens.eat(':') => {
                let earlier = self.labels.insert(label, self.kernel.code.len());
                require!(earlier.is_none(), InvalidPtx, "the label `{label}` is defined twice");
            }
            opcode => self.instruction(opcode, tokens)?,
        }
        Ok(())
    }

    fn instruction(&mut self, text: &'a str, tokens: &mut Tokens<'a>) -> Result {
        let mut opcode = Opcode::new(text);
        // The operands of a call have a syntax of their own, which must not hide the real reason.
        require!(opcode.name != "call", InvalidPtx, "unknown instruction `{text}`");
        instructions::decode(self, &mut opcode, &tokens.list(';', Tokens::operand)?)?;
        require!(opcode.is_understood(), InvalidPtx, "unknown instruction `{text}`");
        Ok(())
    }

    fn place(&mut self, variable: &Variable) -> Result<(Space, u64)> {
        let &Variable { space, alignment, bytes, .. } = variable;
        let variables = &mut self.kernel.variables;
        let address = match variables.iter().find(|placed| placed.bytes == 0) {
            _ if matches!(space, Space::Global | Space::Constant) => {
                self.module.address_of(variable, self.addresses)?
            }
            // Every declaration of dynamic shared memory names the same bytes.
            Some(dynamic) if bytes == 0 => dynamic.address,
            _ => {
                let placed = Placed::new(variables.len(), space, alignment, bytes);
                variables.push(placed);
                placed.address
            }
        };
        if space == Space::Shared {
            self.kernel.static_shared_bytes =
                self.kernel.static_shared_bytes.next_multiple_of(alignment) + bytes;
        }
        self.symbols.insert(variable.name.clone(), (space, address));
        Ok((space, address))
    }

    fn symbol(&mut self, name: &str) -> Result<Option<(Space, u64)>> {
        match self.symbols.get(name) {
            Some(&symbol) => Ok(Some(symbol)),
            None => self.module.variables.get(name).map(|variable| self.place(variable)).transpose(),
        }
    }

    fn new_word(&mut self) -> Word {
        self.kernel.words += 1;
        self.kernel.words - 1
    }

    fn register(&mut self, name: &'a str) -> Result<Register> {
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&register) = self.scopes[depth].placed.get(name) {
                return Ok(register);
            }
            if let Some(ty) = self.scopes[depth].type_of(name) {
                let register = Register {
                    low: self.new_word(),
                    high: if ty.bits() == 64 { self.new_word() } else { ZERO },
                };
                self.scopes[depth].placed.insert(name, register);
                return Ok(register);
            }
        }
        let special = Special::parse(name).ok_or_else(|| violation!(InvalidPtx, "unknown name `{name}`"))?;
        if !self.specials.contains_key(name) {
            let word = self.new_word();
            self.specials.insert(name, word);
            self.kernel.specials.push((special, word));
        }
        Ok(Register { low: self.specials[name], high: ZERO })
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let [low, high] = [value as u32, (value >> 32) as u32].map(|half| {
            if !self.kernel.constants.contains_key(&half) {
                let word = self.new_word();
                self.kernel.constants.insert(half, word);
            }
            self.kernel.constants[&half]
        });
        Register { low, high }
    }

    pub fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        match *operand {
            Operand::Literal(literal) => Ok(self.constant(literal.bits(ty))),
            Operand::Name(name, offset) => match self.symbol(name)? {
                Some((_, address)) => Ok(self.constant(address.wrapping_add_signed(offset))),
                None if offset == 0 => self.register(name),
                None => Err(violation!(InvalidPtx, "only an address can have an offset")),
            },
            Operand::Not(name) => {
                let (source, low) = (self.register(name)?, self.new_word());
                self.emit_scalar("not.pred", Register { low, high: SINK }, &[source]);
                Ok(Register { low, high: ZERO })
            }
            _ => Err(violation!(InvalidPtx, "expected a register or a number")),
        }
    }

    pub fn target(&mut self, operand: &Operand<'a>) -> Result<Register> {
        match *operand {
            Operand::Name("_", 0) => Ok(Register { low: SINK, high: SINK }),
            Operand::Name(name, 0) => {
                self.register(name).map(|register| Register { high: register.high.max(SINK), ..register })
            }
            _ => Err(violation!(InvalidPtx, "expected a register to write")),
        }
    }

    pub fn is_predicate(&self, operand: &Operand) -> bool {
        match operand {
            Operand::Name(name, _) => {
                self.scopes.iter().rev().find_map(|scope| scope.type_of(name)) == Some(Type::Predicate)
            }
            _ => matches!(operand, Operand::Not(_)),
        }
    }

    pub fn address(&mut self, operand: &Operand<'a>, space: Space) -> Result<Address> {
        let Operand::Address(inner) = operand else {
            return Err(violation!(InvalidPtx, "expected an address"));
        };
        let Operand::Name(name, offset) = **inner else {
            return Ok(Address { space, base: self.source(inner, U64)?, offset: 0 });
        };
        let base = match self.symbol(name)? {
            Some((own, address)) if space == Space::Generic => self.constant(window(own) + address),
            Some((_, address)) => self.constant(address),
            None => self.register(name)?,
        };
        Ok(Address { space, base, offset })
    }

    /// Adds an action under the guard of the current statement.
    pub fn emit(&mut self, action: Action) {
        self.kernel.code.push(Instruction { guard: self.guard, action, position: self.position });
    }

    /// Adds a scalar instruction that does part of the work of the current statement.
    pub fn emit_scalar(&mut self, opcode: &str, target: Register, sources: &[Register]) {
        let scalar = Scalar::decode(&mut Opcode::new(opcode)).expect("the decoder's own opcodes are known");
        self.emit(Action::Run(scalar.bind(opcode, target, sources)));
    }

    pub fn emit_branch(&mut self, label: &'a str) {
        self.branches.push((self.kernel.code.len(), label));
        self.emit(Action::Branch(0));
    }
}
