//! A small autodiff server, which leaks or does not. Usage: server MODE [STEPS], at 500 steps a second.
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

trait Register {
    fn register(&mut self, id: u64);
}

#[derive(Default)]
struct Server<T> {
    nodes: HashMap<u64, Arc<T>>,
}

impl Register for Server<[u64; 24]> {
    #[inline(never)]
    fn register(&mut self, id: u64) {
        let node = Arc::new([id; 24]); // the node's line
        self.nodes.insert(id, node);
    }
}

#[inline(always)]
fn remember(table: &mut HashMap<u64, [u64; 16]>, id: u64) {
    table.insert(id, [id; 16]); // the table's line
}

#[derive(Default)]
struct Node {
    parent: Option<Rc<RefCell<Node>>>,
    child: Option<Rc<RefCell<Node>>>,
    weak_child: Weak<RefCell<Node>>,
}

#[inline(never)]
fn link(is_weak: bool) {
    let pair: [Rc<RefCell<Node>>; 2] = [Rc::default(), Rc::default()]; // the cycle's line
    pair[1].borrow_mut().parent = Some(pair[0].clone());
    if is_weak {
        pair[0].borrow_mut().weak_child = Rc::downgrade(&pair[1]);
    } else {
        pair[0].borrow_mut().child = Some(pair[1].clone());
    }
    black_box(pair);
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let mode = arguments[1].as_str();
    let steps: u64 = arguments.get(2).map_or(750, |text| text.parse().unwrap());
    let mut server = Server::<[u64; 24]>::default();
    let mut table = HashMap::new();
    let mut queue = VecDeque::new();
    std::thread::sleep(Duration::from_nanos(1)); // the first sleep starts the tests' clock
    let start = Instant::now();
    for step in 0..steps {
        black_box(vec![0u8; 1 + (step as usize * 7919) % 100_000]);
        match mode {
            "nodes" | "nodes-removed" | "nodes-bounded" | "nodes-half-removed" => {
                for id in 3 * step..3 * step + 3 {
                    server.register(id);
                    match mode {
                        "nodes-removed" => server.nodes.remove(&id),
                        "nodes-half-removed" if id % 2 == 0 => server.nodes.remove(&id),
                        "nodes-bounded" => server.nodes.remove(&id.wrapping_sub(2 * steps)),
                        _ => None,
                    };
                }
            }
            // Three copies of one site, any of which may be the one that makes the table double.
            "table" | "table-cleared" => {
                remember(&mut table, 3 * step);
                remember(&mut table, 3 * step + 1);
                remember(&mut table, 3 * step + 2);
                if mode == "table-cleared" && step % 100 == 99 {
                    table = HashMap::new();
                }
            }
            "cycle" | "cycle-weak" => link(mode == "cycle-weak"),
            "queue" => {
                queue.push_back(vec![1u8; 100 + (step as usize * 31) % 4000]);
                if queue.len() > 150 {
                    queue.pop_front();
                }
            }
            _ => panic!("unknown mode"),
        }
        std::thread::sleep(Duration::from_millis(2 * step).saturating_sub(start.elapsed()));
    }
    black_box((&table, &queue));
}
