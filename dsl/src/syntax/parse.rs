//! Runs the grammar on each statement and builds the syntax tree.

use pest::Parser;
use pest::iterators::Pair;

use super::{
    AxisSyntax, Binding, Definition, Expr, ExprKind, Infix, InputSyntax, Location, Name, OutputSyntax, ParamSyntax,
    RangeSyntax, Relation, Source, errors, statements,
};
use crate::diagnostic::Fallible;
use crate::{Diagnostic, Span, limits};

#[derive(pest_derive::Parser)]
#[grammar = "syntax/grammar.pest"]
struct Grammar;

pub(crate) fn parse(text: &str) -> Result<Source, Vec<Diagnostic>> {
    let statements = statements::split(text).map_err(|diagnostic| vec![diagnostic])?;
    let mut source = Source::default();
    let results = statements.spans.iter().map(|&span| {
        let tree = Tree::parse(Rule::statement, &statements.text, span)?;
        tree.add_to(&mut source)
    });
    let diagnostics: Vec<_> = results.filter_map(Result::err).take(limits::MAX_DIAGNOSTIC_COUNT).collect();
    if diagnostics.is_empty() { Ok(source) } else { Err(diagnostics) }
}

pub(crate) fn parse_expression(text: &str) -> Fallible<Expr> {
    let statements = statements::split(text)?;
    Tree::parse(Rule::lone_expression, &statements.text, Span::new(0, text.len()))?.expr()
}

/// A node of pest's tree, with the offset of its statement.
#[derive(Clone)]
struct Tree<'a> {
    pair: Pair<'a, Rule>,
    offset: usize,
}

impl<'a> Tree<'a> {
    fn parse(rule: Rule, text: &'a str, span: Span) -> Fallible<Self> {
        let mut pairs = Grammar::parse(rule, &text[span.range()]).map_err(|e| errors::explain(&e, text, span))?;
        Ok(Self { pair: pairs.next().expect("the grammar yields one statement"), offset: span.start })
    }

    fn rule(&self) -> Rule {
        self.pair.as_rule()
    }

    fn span(&self) -> Span {
        let start = self.offset + self.pair.as_span().start();
        Span::new(start, start + self.pair.as_str().trim_end().len())
    }

    fn children(&self) -> impl Iterator<Item = Tree<'a>> + use<'a> {
        let offset = self.offset;
        self.pair.clone().into_inner().map(move |pair| Tree { pair, offset })
    }

    fn all(&self, rule: Rule) -> impl Iterator<Item = Tree<'a>> + use<'a> {
        self.children().filter(move |child| child.rule() == rule)
    }

    fn find(&self, rule: Rule) -> Option<Tree<'a>> {
        self.all(rule).next()
    }

    fn expect_child(&self, rule: Rule) -> Tree<'a> {
        self.find(rule).expect("the grammar requires this child")
    }

    fn names(&self) -> impl Iterator<Item = Name> + use<'a> {
        self.all(Rule::name).map(|name| Name { text: super::normalise(name.pair.as_str()), span: name.span() })
    }

    fn name(&self) -> Name {
        self.names().next().expect("the grammar requires a name")
    }

    fn path(&self) -> Option<String> {
        self.find(Rule::path).map(|path| path.pair.as_str().trim_matches('"').to_owned())
    }

    fn expressions(&self) -> Fallible<Vec<Expr>> {
        self.all(Rule::expression).map(|child| child.expr()).collect()
    }

    fn optional_expression(&self) -> Fallible<Option<Expr>> {
        Ok(self.expressions()?.pop())
    }

    fn bounds(&self) -> Fallible<[Expr; 2]> {
        Ok(self.expect_child(Rule::interval).expressions()?.try_into().expect("an interval has two ends"))
    }

    fn binding(&self) -> Fallible<Binding> {
        let value = self.find(Rule::set).unwrap_or_else(|| self.expect_child(Rule::expression));
        Ok(Binding { name: self.name(), value: value.expr()? })
    }

    fn bindings(&self, rule: Rule) -> Fallible<Vec<Binding>> {
        self.all(rule).map(|child| child.binding()).collect()
    }

    fn assignment(&self) -> Fallible<[Expr; 2]> {
        let target = self.children().next().expect("the grammar requires a target");
        Ok([target.expr()?, self.expect_child(Rule::expression).expr()?])
    }

    fn add_to(&self, source: &mut Source) -> Fallible<()> {
        match self.rule() {
            Rule::domain => {
                for axis in self.all(Rule::axis) {
                    source.axes.push(AxisSyntax { name: axis.name(), bounds: axis.bounds()? });
                }
            }
            Rule::region => source.regions.push(self.binding()?),
            Rule::split => source.splits.extend(self.bindings(Rule::binding)?),
            Rule::field => {
                let complex = self.find(Rule::complex).is_some();
                source.fields.extend(self.names().map(|name| (name, complex)));
            }
            Rule::param => {
                for param in self.all(Rule::one_param) {
                    source.params.push(param.param()?);
                }
            }
            Rule::input => source.inputs.push(self.input()?),
            Rule::alias | Rule::function => {
                let Binding { name, value } = self.find(Rule::binding).as_ref().unwrap_or(self).binding()?;
                let formals = self.find(Rule::formals).map(|formals| formals.names().collect());
                source.definitions.push(Definition { name, formals, body: value });
            }
            Rule::periodic => source.periodic.extend(self.names()),
            Rule::exact => source.exact.push(self.assignment()?),
            Rule::guess => source.guess.push(self.assignment()?),
            Rule::unknown => source.unknowns.extend(self.bindings(Rule::binding)?),
            Rule::observe => {
                let path = self.path().expect("the grammar requires a path");
                source.observations.extend(self.names().map(|name| (name, path.clone())));
            }
            Rule::method => source.settings.extend(self.bindings(Rule::setting)?),
            Rule::output => source.outputs.push(OutputSyntax {
                span: self.span(),
                binding: self.expect_child(Rule::binding).binding()?,
                location: self.location()?,
                filter: self.filter()?,
            }),
            _ => source.relations.push(self.relation()?),
        }
        Ok(())
    }

    fn param(&self) -> Fallible<ParamSyntax> {
        let range = if let Some(log) = self.find(Rule::log_range) {
            Some(RangeSyntax::Interval { bounds: log.bounds()?, log: true })
        } else if self.find(Rule::interval).is_some() {
            Some(RangeSyntax::Interval { bounds: self.bounds()?, log: false })
        } else {
            self.find(Rule::set).map(|set| set.expressions()).transpose()?.map(RangeSyntax::Set)
        };
        Ok(ParamSyntax { name: self.name(), default: self.optional_expression()?, range })
    }

    fn input(&self) -> Fallible<InputSyntax> {
        let sampler = self.find(Rule::sampler).map(|sampler| Ok((sampler.name(), sampler.bindings(Rule::setting)?)));
        Ok(InputSyntax {
            name: self.name(),
            formals: self.expect_child(Rule::formals).names().collect(),
            default: self.optional_expression()?,
            sampler: sampler.transpose()?,
            table: self.path(),
        })
    }

    fn location(&self) -> Fallible<Location> {
        Ok(match (self.find(Rule::at), self.find(Rule::on)) {
            (Some(at), _) => Location::At(at.bindings(Rule::binding)?),
            (_, Some(on)) => Location::On(on.name()),
            _ => Location::Interior,
        })
    }

    fn filter(&self) -> Fallible<Option<Expr>> {
        self.find(Rule::filter).map(|filter| filter.expect_child(Rule::expression).expr()).transpose()
    }

    fn relation(&self) -> Fallible<Relation> {
        let mut sides = self.expressions()?.into_iter();
        let left = sides.next().expect("the grammar requires a left side");
        let right = sides.next();
        Ok(Relation { span: self.span(), left, right, location: self.location()?, filter: self.filter()? })
    }

    fn expr(&self) -> Fallible<Expr> {
        let kind = match self.rule() {
            Rule::number => ExprKind::Number(self.number()?),
            Rule::named => match self.find(Rule::arguments) {
                Some(arguments) => ExprKind::Call(self.name(), arguments.expressions()?),
                None => ExprKind::Name(self.name()),
            },
            Rule::vector | Rule::set => ExprKind::Vector(self.expressions()?),
            Rule::group => self.expect_child(Rule::expression).expr()?.kind,
            Rule::power => return self.power(),
            _ => return self.chain(),
        };
        Ok(Expr { kind, span: self.span() })
    }

    fn number(&self) -> Fallible<f64> {
        let value = self.pair.as_str().parse().ok().filter(|value: &f64| value.is_finite());
        value.ok_or_else(|| Diagnostic::new(self.span(), "this number is too large").hint("the largest is 1.7e308"))
    }

    fn chain(&self) -> Fallible<Expr> {
        let mut children = self.children();
        let first = children.next().expect("a chain has an operand").expr()?;
        let mut rest = Vec::new();
        while let (Some(operator), Some(operand)) = (children.next(), children.next()) {
            let known = Infix::SYMBOLS.iter().find(|(_, symbol)| *symbol == operator.pair.as_str());
            rest.push((known.expect("the grammar's operators are all listed").0, operand.expr()?));
        }
        Ok(if rest.is_empty() {
            first
        } else {
            Expr { kind: ExprKind::Chain(Box::new(first), rest), span: self.span() }
        })
    }

    /// Folds from the right, each sign taking in the powers after it: `-a^-b^c` is `-(a^-(b^c))`.
    fn power(&self) -> Fallible<Expr> {
        let operands: Vec<_> = self.all(Rule::signed).collect();
        if operands.len() > limits::MAX_NESTING_DEPTH {
            let message = format!("this chain of powers is longer than the limit of {}", limits::MAX_NESTING_DEPTH);
            return Err(Diagnostic::new(self.span(), message));
        }
        let mut exponent: Option<Expr> = None;
        for operand in operands.iter().rev() {
            let mut value = operand.children().last().expect("a sign has an operand").expr()?;
            if let Some(exponent) = exponent {
                let span = value.span.to(exponent.span);
                value = Expr { kind: ExprKind::Chain(Box::new(value), vec![(Infix::Pow, exponent)]), span };
            }
            if operand.all(Rule::plus_minus).filter(|sign| sign.pair.as_str() == "-").count() % 2 == 1 {
                value = Expr { span: operand.span().to(value.span), kind: ExprKind::Negate(Box::new(value)) };
            }
            exponent = Some(value);
        }
        Ok(exponent.expect("a power has an operand"))
    }
}
