//! Fits LCRs to this site's tables: columns by name, and the rules that came with them.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;
use toklat_protocol::{
    Edit, Equality, Handler, Lcr, OnDelete, Row, Shape, TableName, Transaction, Value,
};

use crate::conflict::{Decision, Kept};
use crate::fault::Interrupt;
use crate::key::Key;
use crate::replay::{Change, Order};
use crate::{Fault, TableId, TableSchema};

/// A shape's rules, by the column numbers of this site's table.
#[derive(Debug)]
pub(crate) struct Rules {
    pub table: Rc<Table>,
    /// Every column is in exactly one.
    pub groups: Vec<Group>,
    pub on_delete: OnDelete,
}

#[derive(Debug)]
pub(crate) struct Group {
    pub columns: Vec<usize>,
    pub handler: Handler,
    /// The column that the handler looks at.
    pub by: Option<usize>,
}

impl Rules {
    fn new(table: &Rc<Table>, shape: &Shape) -> Rules {
        let mut groups: Vec<Group> = Vec::new();
        for group in &shape.rules.groups {
            let by = match &group.handler {
                Handler::Maximum { by }
                | Handler::Minimum { by }
                | Handler::Priority { by, .. } => table.column(by),
                _ => None,
            };
            let columns = group.columns.iter().filter_map(|name| table.column(name)).collect();
            groups.push(Group { columns, handler: group.handler.clone(), by });
        }
        let grouped: HashSet<usize> = groups.iter().flat_map(|g| &g.columns).copied().collect();
        for column in (0..table.columns.len()).filter(|column| !grouped.contains(column)) {
            groups.push(Group { columns: vec![column], handler: Handler::Latest, by: None });
        }
        Rules { table: table.clone(), groups, on_delete: shape.rules.on_delete }
    }

    pub fn decision(&self, group: &Group, fell_back: bool, kept: Kept) -> Decision {
        let columns = group.columns.iter().map(|&c| self.table.columns[c].clone()).collect();
        Decision { columns, handler: group.handler.name().to_owned(), fell_back, kept }
    }
}

/// A table of this site.
#[derive(Debug)]
pub(crate) struct Table {
    pub id: TableId,
    pub name: TableName,
    pub columns: Vec<String>,
    /// In column order.
    pub key: Vec<(usize, Equality)>,
    fills: Vec<Option<Row>>,
}

impl Table {
    fn new(id: TableId, schema: TableSchema) -> Table {
        let (columns, fills): (Vec<String>, _) =
            schema.columns.into_iter().map(|column| (column.name, column.fill)).unzip();
        let equality =
            |name: &String| schema.key.iter().find(|key| key.name == *name).map(|k| k.equality);
        let key = columns.iter().enumerate().filter_map(|(c, name)| Some((c, equality(name)?)));
        Table { id, name: schema.name, key: key.collect(), columns, fills }
    }

    fn column(&self, name: &String) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    /// A hash of this table's name and `bytes`.
    pub fn identify(&self, bytes: &[u8]) -> [u8; 16] {
        let schema = self.name.schema.as_deref().unwrap_or_default();
        let name = [schema.as_bytes(), self.name.name.as_bytes()].join(&0);
        let seed = xxhash_rust::xxh3::xxh3_64(&name);
        xxhash_rust::xxh3::xxh3_128_with_seed(bytes, seed).to_be_bytes()
    }

    /// The same at a site whose columns are in another order.
    pub fn identify_row(&self, row: &Row) -> [u8; 16] {
        let mut values: Vec<_> = self.columns.iter().zip(row.values()).collect();
        values.sort_unstable_by_key(|(name, _)| *name);
        self.identify(values.into_iter().map(|(_, value)| value).collect::<Row>().as_bytes())
    }

    /// How to make rows with `columns` into rows of this table.
    pub fn projection(&self, columns: &[String]) -> Result<Projection, String> {
        if columns == self.columns {
            return Ok(Projection(None));
        }
        let source = |(name, fill): (&String, &Option<Row>)| {
            let position = columns.iter().position(|column| column == name);
            position.map(Source::Column).or_else(|| fill.clone().map(Source::Fill)).ok_or_else(
                || {
                    format!(
                        "column \"{name}\" exists here but not in the changes, and has no constant \
                     default; drop it here until they are applied"
                    )
                },
            )
        };
        let sources: Result<_, _> = self.columns.iter().zip(&self.fills).map(source).collect();
        Ok(Projection(Some(sources?)))
    }

    /// What keeps a peer's changes of this shape from being applied here without loss.
    fn misfit(&self, shape: &Shape) -> Option<String> {
        if let Some(name) = shape.columns.iter().find(|name| self.column(name).is_none()) {
            return Some(format!("column \"{name}\" is missing here; add it"));
        }
        let mut theirs: Vec<&str> = shape.rules.key.iter().map(|key| &*key.name).collect();
        let mut ours: Vec<&str> = self.key.iter().map(|(c, _)| &*self.columns[*c]).collect();
        theirs.sort_unstable();
        ours.sort_unstable();
        // Changes from before a table got its key are welcome.
        (!theirs.is_empty() && theirs != ours).then(|| {
            let (theirs, ours) = (theirs.join(", "), ours.join(", "));
            format!("its key is ({theirs}) there and ({ours}) here; make the keys equal")
        })
    }
}

#[derive(Debug)]
enum Source {
    Column(usize),
    Fill(Row),
}

#[derive(Debug)]
pub(crate) struct Projection(Option<Vec<Source>>);

impl Projection {
    pub fn of(&self, row: &Row) -> Row {
        let Some(sources) = &self.0 else { return row.clone() };
        let values: SmallVec<[Value<'_>; 16]> = row.values().collect();
        let value = |source| match source {
            &Source::Column(column) => values.get(column).copied(),
            Source::Fill(fill) => fill.values().next(),
        };
        sources.iter().map(|source| value(source).unwrap_or(Value::Null)).collect()
    }
}

#[derive(Debug)]
struct Binding {
    rules: Rc<Rules>,
    projection: Projection,
    misfit: Option<String>,
}

/// What an LCR does to this site's table. One that moves a key is a delete and an insert.
#[derive(Debug)]
pub(crate) enum Effect {
    Keyed(Key, Change),
    /// The row has no key. Either `old` or `new` is set.
    Keyless(Change),
    Truncate(Order),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It is still to be applied, so all of it must fit.
    Apply,
    /// It is in the rows already; what the site has dropped since no longer matters.
    Remember,
}

#[derive(Debug, Default)]
pub(crate) struct Binder {
    tables: Vec<Rc<Table>>,
    by_name: HashMap<TableName, TableId>,
    bindings: HashMap<Arc<Shape>, Option<Rc<Binding>>>,
    /// Looked up by address, which spares hashing a shape for each LCR.
    recent: Vec<(Arc<Shape>, Option<Rc<Binding>>)>,
    /// Shapes that did not fit a schema read after they were first met.
    odd_shapes: HashSet<Arc<Shape>>,
    scratch: Vec<u8>,
}

impl Binder {
    pub fn use_tables(&mut self, schemas: Vec<TableSchema>) {
        let tables = schemas.into_iter().enumerate();
        self.tables = tables.map(|(id, schema)| Rc::new(Table::new(id, schema))).collect();
        self.by_name = self.tables.iter().map(|table| (table.name.clone(), table.id)).collect();
        self.bindings.clear();
        self.recent.clear();
    }

    pub fn tables(&self) -> &[Rc<Table>] {
        &self.tables
    }

    /// Says that the schema was read after this shape arose, so reading it again would not help.
    pub fn trust_schema_for(&mut self, shape: Arc<Shape>) {
        self.odd_shapes.insert(shape);
    }

    /// Hands over the effects of `transaction.lcrs[index]`.
    pub fn bind(
        &mut self,
        transaction: &Transaction,
        index: usize,
        purpose: Purpose,
        mut take: impl FnMut(TableId, Effect),
    ) -> Result<(), Interrupt> {
        let Lcr { clock, shape, edit } = &transaction.lcrs[index];
        let binding = match (self.binding(shape)?, purpose) {
            (None, Purpose::Remember) => return Ok(()),
            (None, Purpose::Apply) => {
                let problem = "it is not replicated here; create it, or see `toklat check`";
                return Err(mismatch(shape, problem));
            }
            (Some(binding), _) => binding,
        };
        if let (Some(problem), Purpose::Apply) = (&binding.misfit, purpose) {
            return Err(mismatch(shape, problem));
        }
        // In a group the clock alone tells LCRs apart, and must: its parts are parked separately.
        let sequence = match transaction.header.is_group {
            true => 0,
            false => transaction.part.first_lcr + index as u32,
        };
        let order = Order { clock: *clock, origin: transaction.origin, sequence };
        let table = &binding.rules.table;
        if matches!(edit, Edit::Truncate) {
            take(table.id, Effect::Truncate(order));
            return Ok(());
        }
        let mut keyed = |row: Option<&Row>| {
            let row = row.map(|row| binding.projection.of(row));
            (row.as_ref().and_then(|row| Key::of(row, &table.key, &mut self.scratch)), row)
        };
        let ((old_key, old), (new_key, new)) = (keyed(edit.before()), keyed(edit.after()));
        let mut emit = |key: Option<Key>, old: Option<Row>, new: Option<Row>| {
            if old.is_some() || new.is_some() {
                let change = Change { order, rules: binding.rules.clone(), old, new };
                match key {
                    Some(key) => take(table.id, Effect::Keyed(key, change)),
                    None => take(table.id, Effect::Keyless(change)),
                }
            }
        };
        if old_key.is_some() && old_key == new_key {
            emit(old_key, old, new);
        } else {
            emit(old_key, old, None);
            emit(new_key, None, new);
        }
        Ok(())
    }

    /// `None` if the site has no such table.
    fn binding(&mut self, shape: &Arc<Shape>) -> Result<Option<Rc<Binding>>, Interrupt> {
        const RECENT: usize = 32;
        if let Some((_, found)) = self.recent.iter().rfind(|(s, _)| Arc::ptr_eq(s, shape)) {
            return Ok(found.clone());
        }
        let binding = match self.bindings.get(shape) {
            Some(binding) => binding.clone(),
            None => self.first_binding(shape)?,
        };
        if self.recent.len() == RECENT {
            self.recent.drain(..RECENT / 2);
        }
        self.recent.push((shape.clone(), binding.clone()));
        Ok(binding)
    }

    fn first_binding(&mut self, shape: &Arc<Shape>) -> Result<Option<Rc<Binding>>, Interrupt> {
        let table = self.by_name.get(&shape.table).map(|&id| &self.tables[id]);
        let fits = |table: &Rc<Table>| {
            table.columns.len() == shape.columns.len() && table.misfit(shape).is_none()
        };
        // The table may have been altered since its schema was read.
        if !table.is_some_and(fits) && self.odd_shapes.insert(shape.clone()) {
            return Err(Interrupt::Stale);
        }
        let binding = match table {
            Some(table) => Some(Rc::new(Binding {
                rules: Rc::new(Rules::new(table, shape)),
                projection: table.projection(&shape.columns).map_err(|p| mismatch(shape, &p))?,
                misfit: table.misfit(shape),
            })),
            None => None,
        };
        self.bindings.insert(shape.clone(), binding.clone());
        Ok(binding)
    }
}

fn mismatch(shape: &Shape, problem: &str) -> Interrupt {
    Interrupt::Fault(Fault::Stopped(format!(
        "changes to table {} do not fit this site: {problem}. They wait, and nothing is lost",
        shape.table
    )))
}
