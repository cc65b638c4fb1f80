//! How soon the page shows a large profile, and how soon it follows a click.

use std::collections::BTreeSet;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use stacktap_integration::{Browser, run, stacktap};

use crate::report::median;

const STACKS: usize = 100_000;
const FUNCTIONS: u64 = 20_000;
const ZOOMS: usize = 10;
/// Chromium goes on starting for a while after it answers, which is no cost of the page.
const BROWSER_START: Duration = Duration::from_secs(3);

/// Calls `done` with the page's clock once the frame that is being made has been painted, ahead of
/// any work that the page has put off until then.
const AFTER_PAINT: &str = "const afterPaint = (done) => requestAnimationFrame(() => {
    scheduler.postTask(() => done(performance.now()), { priority: 'user-blocking' });
});";

/// Stacks of 12 to 48 frames. Each function has eight callees, of which some are far likelier.
fn distinct_stacks() -> String {
    let mut state = 1_u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state >> 33
    };
    let mut stacks = BTreeSet::new();
    while stacks.len() < STACKS {
        let mut function = 0;
        let callee = |_| {
            let choice = if random() % 3 == 0 { 1 + u64::from(random().trailing_zeros()).min(6) } else { 0 };
            function = (function * 8 + choice + 1) * 7919 % FUNCTIONS;
            format!("shop::module_{}::function_{function}", function % 97)
        };
        let depth = 12 + stacks.len() % 37;
        stacks.insert((0..depth).map(callee).collect::<Vec<_>>().join(";"));
    }
    stacks.iter().map(|stack| format!("shop;{stack} {}\n", 1 + random() % 5)).collect()
}

pub fn drawing(runs: u32) -> String {
    fs::write("large.folded", distinct_stacks()).unwrap();
    let start = Instant::now();
    run(&mut stacktap(&["view", "large.folded", "-o", "large.html"]));
    let (conversion, size) = (start.elapsed(), fs::metadata("large.html").unwrap().len());

    let (mut draws, mut tables, mut zooms, mut nodes) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..runs {
        // A new browser has none of the page's code compiled.
        let mut browser = Browser::start();
        sleep(BROWSER_START);
        let watcher = format!(
            "{AFTER_PAINT}
             const drawn = new Promise((done) => new MutationObserver(() => {{
                 if (document.querySelector('main')?.hidden === false) afterPaint(done);
             }}).observe(document, {{ subtree: true, attributeFilter: ['hidden'] }}));
             const listed = new Promise((done) => new MutationObserver(() => {{
                 if (document.querySelector('tbody tr')) afterPaint(done);
             }}).observe(document, {{ subtree: true, attributeFilter: ['aria-busy'] }}));
             let zoomed;
             addEventListener('click', (event) => {{
                 zoomed = new Promise((done) => afterPaint((now) => done(now - event.timeStamp)));
             }});"
        );
        browser.call("Page.enable", json!({}));
        browser.call("Page.addScriptToEvaluateOnNewDocument", json!({ "source": watcher }));
        browser.open("large.html");
        draws.push(browser.evaluate("drawn").as_f64().unwrap());
        tables.push(browser.evaluate("listed").as_f64().unwrap());
        nodes = browser.evaluate("app.flame.scene.graph.tree.size").as_u64().unwrap();
        for zoom in 0..ZOOMS {
            let frames = browser.frames();
            let narrow: Vec<_> = frames.iter().filter(|frame| (0.02..0.7).contains(&frame.width)).collect();
            let target = narrow[zoom * narrow.len() / ZOOMS];
            browser.hover(target.middle);
            browser.click_at(target.middle);
            zooms.push(browser.evaluate("zoomed").as_f64().unwrap());
            assert!(browser.frame(&target.name).width > 0.999, "the click did not zoom");
            browser.click("#unzoom");
            zooms.push(browser.evaluate("zoomed").as_f64().unwrap());
        }
    }
    let summary = |times: Vec<f64>| {
        format!("{:.0} ms (slowest {:.0})", median(times.clone()), times.iter().copied().fold(0.0, f64::max))
    };
    format!(
        "| Distinct stacks | Frames in the tree | Page | `view -o` | First draw | With the table | Zoom |\n|---|---|---|---|---|---|---|\n\
         | {STACKS} | {nodes} | {:.1} MiB | {conversion:.1?} | {} | {} | {} |",
        size as f64 / f64::from(1 << 20),
        summary(draws),
        summary(tables),
        summary(zooms),
    )
}
