//! Allows one `SELECT` statement over the tables in its config, such as
//! `{"tables": {"ships": ["name", "tons"]}}`. Every column must belong to the table that is named.

use std::collections::BTreeMap;

use bulkhead_sdk::filter::{ByteFilter, Bytewise, Request};
use bulkhead_sdk::{Empty, Error, Result, export_filter};
use regex_automata::Anchored;
use regex_automata::dfa::{Automaton, StartKind, dense::DFA};
use regex_automata::util::{primitives::StateID, start};

struct Select {
    statements: &'static DFA<Vec<u32>>,
    state: StateID,
}

impl ByteFilter for Select {
    type Config = Statements;
    type Params = Empty;

    fn start(Statements(statements): &'static Statements, _: &Request<Empty>) -> Result<Self> {
        let state = statements.start_state(&start::Config::new().anchored(Anchored::Yes));
        Ok(Select { statements, state: state.map_err(Error::failed)? })
    }

    fn next(&self, byte: u8) -> Option<Self> {
        let state = self.statements.next_state(self.state, byte);
        (!self.statements.is_dead_state(state)).then_some(Select { state, ..*self })
    }

    fn may_end(&self) -> bool {
        self.statements.is_match_state(self.statements.next_eoi_state(self.state))
    }
}

/// Built while the config is read, so it is part of the snapshot and costs a request nothing.
#[derive(serde::Deserialize)]
#[serde(try_from = "Config")]
struct Statements(DFA<Vec<u32>>);

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    tables: BTreeMap<String, Vec<String>>,
}

impl TryFrom<Config> for Statements {
    type Error = Error;

    fn try_from(Config { tables }: Config) -> Result<Self> {
        if tables.is_empty() {
            return Err(Error::invalid("`tables` is empty; give each table's name and its columns"));
        }
        let patterns = tables.iter().map(|(table, columns)| pattern(table, columns));
        let patterns = patterns.collect::<Result<Vec<_>>>()?;
        // An automaton that could also start in the middle of a text would be many times larger.
        let anchored = DFA::config().start_kind(StartKind::Anchored);
        DFA::builder().configure(anchored).build_many(&patterns).map(Statements).map_err(Error::invalid)
    }
}

fn pattern(table: &str, columns: &[String]) -> Result<String> {
    let is_name =
        |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    if !is_name(table) || columns.is_empty() || !columns.iter().all(|column| is_name(column)) {
        return Err(Error::invalid(format!(
            "table {table:?} needs columns, and names of letters, digits and _"
        )));
    }
    let column = format!("({})", columns.join("|"));
    let test = format!("{column} (=|<>|<=?|>=?) (-?[0-9]+|'[ -~&&[^'\\\\]]*')");
    Ok(format!(
        "SELECT (\\*|COUNT\\(\\*\\)|{column}(, {column})*) FROM {table}\
         ( WHERE {test}( (AND|OR) {test})*)?( ORDER BY {column}( DESC)?)?( LIMIT [0-9]+)?;$"
    ))
}

export_filter!(Bytewise<Select>);
