//! A kernel's body as statements, with the helpers that pause written out in it.

use super::tokens::{Place, Search, Token, Tokens};

/// Why a kernel is left to run on fibers. It is for whoever reads or debugs this code.
pub(super) type Refusal = &'static str;
pub(super) type Attempt<T = ()> = Result<T, Refusal>;

pub(super) fn require(holds: bool, otherwise: Refusal) -> Attempt {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(super) enum Role {
    /// Each thread has its own.
    #[default]
    Value,
    /// The same, where it starts as the kernel's parameter of that name.
    Parameter,
    /// It is never made: only the type that its initializer gives is wanted.
    TypeOnly,
    /// It has its initializer's type, and gets its value from a helper's `return`.
    Result,
    /// What a meeting gives to the whole block.
    Outcome,
    Type,
    Constant,
    /// A static or shared variable.
    Memory,
    /// A helper's shared variable. All calls with this signature have the one that is declared at this token.
    HelperMemory {
        signature: usize,
        token: usize,
    },
}

/// What a declaration's text shows of a variable's type.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(super) enum Form {
    Integer,
    /// Any other built-in type.
    Number,
    Pointer,
    Array,
    Reference,
    Lambda,
    /// `auto`.
    Deduced,
    #[default]
    Unknown,
}

#[derive(Debug, Default)]
pub(super) struct Variable<'a> {
    pub name: &'a str,
    pub role: Role,
    pub form: Form,
    pub is_const: bool,
    /// The type as it was written.
    pub written: Tokens<'a>,
    /// All that comes before the initializer.
    pub declaration: Tokens<'a>,
    /// With its `=` or its brackets.
    pub initializer: Tokens<'a>,
    pub place: Place<'a>,
}

impl<'a> Variable<'a> {
    /// The expression after `=`.
    pub fn value(&self) -> Option<&[Token<'a>]> {
        (self.initializer.at(0) == "=").then(|| &self.initializer[1..])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Jump {
    Break,
    Continue,
    Return,
}

#[derive(Debug)]
pub(super) enum Statement<'a> {
    Declaration(usize),
    /// A declaration that is the same for all threads, such as a type's or a shared variable's.
    Common(Tokens<'a>, Place<'a>),
    /// Also any statement that is not looked into, such as a `switch`.
    Expression(Tokens<'a>, Place<'a>),
    Block(Vec<Self>),
    If(Branch<'a>),
    Loop(Loop<'a>),
    /// A helper's body, with a number of its own.
    Call(usize, Vec<Self>),
    Jump(Jump),
    Meeting(Meeting<'a>),
}

#[derive(Debug)]
pub(super) struct Branch<'a> {
    pub is_constexpr: bool,
    pub condition: Tokens<'a>,
    pub place: Place<'a>,
    pub then: Vec<Statement<'a>>,
    pub otherwise: Vec<Statement<'a>>,
}

#[derive(Debug)]
pub(super) struct Loop<'a> {
    pub number: usize,
    pub start: Vec<Statement<'a>>,
    pub condition: Tokens<'a>,
    pub place: Place<'a>,
    /// False for a `do` loop.
    pub tests_first: bool,
    pub steps: Vec<Tokens<'a>>,
    pub body: Vec<Statement<'a>>,
}

/// A barrier, or the part of a warp function or a reduction in which threads exchange values.
#[derive(Debug)]
pub(super) struct Meeting<'a> {
    pub is_for_block: bool,
    /// An expression that does it for all active threads.
    pub call: Tokens<'a>,
    /// The lanes of a warp that it waits for.
    pub mask: Tokens<'a>,
    /// The variable that gets the expression's value.
    pub result: Option<usize>,
}

impl<'a> Statement<'a> {
    pub fn children(&self) -> impl Iterator<Item = &Self> {
        let (first, second): (&[Self], &[Self]) = match self {
            Self::Block(body) | Self::Call(_, body) => (body, &[]),
            Self::If(branch) => (&branch.then, &branch.otherwise),
            Self::Loop(repeated) => (&repeated.start, &repeated.body),
            _ => (&[], &[]),
        };
        first.iter().chain(second)
    }

    /// Whether `test` holds for this statement or for one within it.
    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.children().any(|child| child.any(test))
    }

    /// Whether it has a jump of this kind to somewhere outside it.
    pub fn leaves_by(&self, jump: Jump) -> bool {
        match self {
            Self::Jump(own) => *own == jump,
            Self::Call(..) => false,
            Self::Loop(_) if jump != Jump::Return => false,
            _ => self.children().any(|child| child.leaves_by(jump)),
        }
    }

    pub fn can_leave(&self) -> bool {
        [Jump::Break, Jump::Continue, Jump::Return].into_iter().any(|jump| self.leaves_by(jump))
    }
}
