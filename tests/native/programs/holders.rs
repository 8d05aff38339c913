//! Each mode keeps its nodes in another way. Usage: holders MODE... [fixed], for 450 steps at 500 a second.
//! Modes that allocate in different functions can run together, and give one finding each.
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hint::black_box;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

type Node = [u64; 12];

#[derive(Default)]
struct Graph {
    nodes: HashMap<u64, Arc<Node>>,
}

#[derive(Default)]
struct Server {
    name: String,
    graph: Box<Graph>,
}

static SERVER: OnceLock<Mutex<Server>> = OnceLock::new();
static ORDERED: Mutex<BTreeMap<u64, Box<Node>>> = Mutex::new(BTreeMap::new());
thread_local!(static TAPE: RefCell<Vec<Box<Node>>> = RefCell::default());

#[inline(never)]
fn shared(id: u64) -> Arc<Node> {
    Arc::new([id; 12])
}

#[inline(never)]
fn boxed(id: u64) -> Box<Node> {
    Box::new([id; 12])
}

#[inline(never)]
fn register(key: u64, step: u64) {
    let mut server = SERVER.get_or_init(Default::default).lock().unwrap();
    server.name = format!("step {step}");
    server.graph.nodes.insert(key, shared(step));
}

#[inline(never)]
fn order(key: u64) {
    ORDERED.lock().unwrap().insert(key, Box::new([key; 12]));
}

#[inline(never)]
fn record(key: u64) {
    let node = taped(key);
    TAPE.with(|tape| {
        tape.borrow_mut().truncate(key as usize);
        tape.borrow_mut().push(node);
    })
}

#[inline(never)]
fn taped(id: u64) -> Box<Node> {
    Box::new([id + 1; 12])
}

#[derive(Default)]
struct Layer {
    outputs: Vec<Arc<Output>>,
}

struct Output {
    _strong: Option<Arc<Mutex<Layer>>>,
    _weak: Weak<Mutex<Layer>>,
}

#[inline(never)]
fn forward(is_fixed: bool) {
    let layer = Arc::new(Mutex::new(Layer::default())); // the layer's line
    let output = Arc::new(Output { _strong: (!is_fixed).then(|| layer.clone()), _weak: Arc::downgrade(&layer) });
    layer.lock().unwrap().outputs.push(output);
    black_box(layer);
}

struct Step {
    _saved: Node,
    _before: Option<Box<Step>>,
}

fn main() {
    let modes: Vec<String> = std::env::args().skip(1).collect();
    let is_fixed = modes.iter().any(|mode| mode == "fixed");
    let mut history = VecDeque::new();
    let mut last: Option<Box<Step>> = None;
    std::thread::sleep(Duration::from_nanos(1)); // the first sleep starts the tests' clock
    let start = Instant::now();
    for step in 0..450 {
        let key = if is_fixed { step % 10 } else { step };
        for mode in &modes {
            match mode.as_str() {
                "static" => register(key, step),
                "tree" => order(key),
                "thread-local" => record(key),
                "local" => {
                    history.truncate(key as usize);
                    history.push_back(boxed(step));
                }
                "list" => last = Some(Box::new(Step { _saved: [step; 12], _before: last.take().filter(|_| key > 0) })),
                "cycle" => forward(is_fixed),
                "lost" if is_fixed => drop(black_box(boxed(step))),
                "lost" => std::mem::forget(black_box(boxed(step))),
                "fixed" => {}
                _ => panic!("unknown mode"),
            }
        }
        std::thread::sleep(Duration::from_millis(2 * step).saturating_sub(start.elapsed()));
    }
    black_box((history, last));
}
