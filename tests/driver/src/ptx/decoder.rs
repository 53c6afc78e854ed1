//! Builds a kernel: gives each name its words in the register file, and collects the instructions.

use std::collections::HashMap;

use super::kernel::{Kernel, Special};
use super::memory::{Address, LaunchVariable, window};
use super::module_variables::ModuleVariables;
use super::opcode::{Opcode, Space, Type, U64};
use super::registers::{Register, SINK, Word, ZERO};
use super::scalar::Scalar;
use super::syntax::{Operand, Variable};
use super::warp::{Action, Instruction};
use crate::address_space::AddressSpace;
use crate::error::{Result, require, violation};

/// The registers that one pair of braces declares.
#[derive(Default)]
struct Scope<'a> {
    /// The type of each name, and the count if the name is a family such as `%r<9>`.
    declared: HashMap<&'a str, (Type, Option<i64>)>,
    /// A register gets its words on first use, so registers that are used together lie close in memory.
    allocated: HashMap<&'a str, Register>,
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
    /// The text of the whole module.
    text: &'a str,
    module_variables: &'a ModuleVariables,
    addresses: &'a AddressSpace,
    pub kernel: Kernel,
    scopes: Vec<Scope<'a>>,
    specials: HashMap<&'a str, Word>,
    /// The space and the address of each variable that has been declared or used.
    symbols: HashMap<String, (Space, u64)>,
    labels: HashMap<&'a str, usize>,
    /// Branches whose targets are filled in at the end.
    branches: Vec<(usize, &'a str)>,
    /// The guard and the position of the current statement.
    pub guard: Option<(Word, bool)>,
    pub position: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(
        text: &'a str,
        module_variables: &'a ModuleVariables,
        name: &str,
        position: usize,
        addresses: &'a AddressSpace,
    ) -> Self {
        let constants = HashMap::from([(0, ZERO)]);
        Self {
            text,
            module_variables,
            addresses,
            kernel: Kernel { name: name.to_owned(), words: SINK + 1, constants, ..Kernel::default() },
            scopes: Vec::new(),
            specials: HashMap::new(),
            symbols: HashMap::new(),
            labels: HashMap::new(),
            branches: Vec::new(),
            guard: None,
            position,
        }
    }

    pub fn open_scope(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn close_scope(&mut self) {
        self.scopes.pop();
    }

    pub fn has_open_scope(&self) -> bool {
        !self.scopes.is_empty()
    }

    /// Declares a register, or a family such as `%r<9>` if there is a `count`.
    pub fn declare_register(&mut self, name: &'a str, ty: Type, count: Option<i64>) {
        self.scopes.last_mut().expect("a statement is in a scope").declared.insert(name, (ty, count));
    }

    pub fn define_label(&mut self, label: &'a str) -> Result {
        let earlier = self.labels.insert(label, self.kernel.code.len());
        require!(earlier.is_none(), InvalidPtx, "the label `{label}` is defined twice");
        Ok(())
    }

    /// Fills in the targets of the branches, once every label is known.
    pub fn resolve_branches(&mut self) -> Result {
        for &(index, label) in &self.branches {
            self.position = self.kernel.code[index].position;
            let target =
                self.labels.get(label).ok_or_else(|| violation!(InvalidPtx, "unknown label `{label}`"))?;
            self.kernel.code[index].action = Action::Branch(*target);
        }
        Ok(())
    }

    pub fn declare_variable(&mut self, variable: &Variable) -> Result<(Space, u64)> {
        let &Variable { space, alignment, bytes, .. } = variable;
        let variables = &mut self.kernel.variables;
        let address = match variables.iter().find(|existing| existing.bytes == 0) {
            _ if matches!(space, Space::Global | Space::Constant) => {
                self.module_variables.address_of(variable, self.text, self.addresses)?
            }
            // Every declaration of dynamic shared memory names the same bytes.
            Some(dynamic) if bytes == 0 => dynamic.address,
            _ => {
                let new = LaunchVariable::new(variables.len(), space, alignment, bytes);
                variables.push(new);
                new.address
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
            None => self
                .module_variables
                .declared
                .get(name)
                .map(|variable| self.declare_variable(variable))
                .transpose(),
        }
    }

    fn new_word(&mut self) -> Word {
        self.kernel.words += 1;
        self.kernel.words - 1
    }

    pub fn register(&mut self, name: &'a str) -> Result<Register> {
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&register) = self.scopes[depth].allocated.get(name) {
                return Ok(register);
            }
            if let Some(ty) = self.scopes[depth].type_of(name) {
                let register = Register {
                    low: self.new_word(),
                    high: if ty.bits() == 64 { self.new_word() } else { ZERO },
                };
                self.scopes[depth].allocated.insert(name, register);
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
            Some((variable_space, address)) if space == Space::Generic => {
                self.constant(window(variable_space) + address)
            }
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
