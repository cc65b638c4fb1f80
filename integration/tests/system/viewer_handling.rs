//! How the page handles: Back, the keyboard, focus, scrolling and narrow windows.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use stacktap_integration::workloads::spin_with_leaf;
use stacktap_integration::*;

/// 300 functions under `serve`, and `price` under two callers.
fn open_shop() -> Browser {
    let many: String =
        (0..300).map(|number| format!("main;serve;step_{number}_a {}\n", 1 + number % 7)).collect();
    fs::write(
        "shop.folded",
        format!("{many}main;serve;price 900\nmain;audit;price 300\nmain;{} 9\n", "long".repeat(200)),
    )
    .unwrap();
    run(&mut stacktap(&["view", "shop.folded", "-o", "shop.html"]));
    let mut browser = Browser::start();
    browser.open("shop.html");
    browser
}

fn focused(browser: &mut Browser) -> String {
    browser.evaluate("document.activeElement.id").as_str().unwrap().into()
}

#[test]
fn back_undoes_one_edit_of_the_search() {
    isolated(|| {
        let mut browser = open_shop();
        browser.press("/");
        ["p", "r"].into_iter().for_each(|letter| browser.press(letter));
        let audit = browser.frame("audit");
        browser.click_at(audit.middle);
        let zoomed = browser.evaluate("location.hash");
        browser.click("#search");
        ["i", "c"].into_iter().for_each(|letter| browser.press(letter));
        for hash in [zoomed, json!("#search=pr"), json!("")] {
            browser.evaluate("history.back()");
            browser.wait_for(&format!("location.hash == {hash}"));
        }
    });
}

#[test]
fn the_keyboard_leads_from_the_search_up_the_callers() {
    isolated(|| {
        let mut browser = open_shop();
        browser.press("/");
        browser.type_text("pric");
        browser.press("Enter");
        assert_eq!(browser.texts("#callers .name"), ["serve", "audit"]);
        assert!(browser.frame("price").width > 0.999 && browser.has_frame("audit"));
        ["ArrowDown", "Enter"].into_iter().for_each(|key| browser.press(key));
        assert_eq!(
            (browser.text("#detail-name"), focused(&mut browser)),
            ("audit".into(), "callers-main@".into())
        );
    });
}

#[test]
fn the_table_starts_at_its_top_and_hides_nothing() {
    isolated(|| {
        let mut browser = open_shop();
        let scroll = "document.querySelector('#table-box').scrollTop";
        for search in ["", "step"] {
            assert_eq!(browser.evaluate(&format!("{scroll} = 900; {scroll}")), 900);
            if search.is_empty() {
                browser.click("#sort-total");
            } else {
                browser.press("/");
                browser.type_text(search);
            }
            assert_eq!(browser.evaluate(scroll), 0);
        }
        browser.type_text("absent");
        assert_eq!(
            (browser.text("#matched"), browser.evaluate("document.querySelector('#no-rows').hidden")),
            ("no match".into(), json!(false))
        );

        browser.call(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": 900, "height": 700, "deviceScaleFactor": 1, "mobile": false }),
        );
        browser.open("shop.html#search=longlong");
        browser.evaluate("document.querySelector('tbody tr').scrollIntoView({ block: 'nearest' })");
        browser.click("tbody tr");
        let in_sight = "(({ top, bottom }) => top >= 0 && bottom <= innerHeight)(document.querySelector('#callers li').getBoundingClientRect())";
        assert_eq!(
            (browser.evaluate(in_sight), browser.text("#detail-name")),
            (json!(true), "long".repeat(200))
        );
        assert_eq!(
            browser.evaluate(
                "((name) => name.scrollWidth <= name.clientWidth)(document.querySelector('#detail-name'))"
            ),
            true
        );
    });
}

#[test]
fn filters_and_ranges_follow_each_other() {
    alone(|| {
        spin_with_leaf("early_leaf", "early", &[]);
        spin_with_leaf("late_leaf", "late", &[]);
        let script = "OTEL_SERVICE_NAME=first ./early 200; OTEL_SERVICE_NAME=second ./late 600";
        run(&mut stacktap(&["record", "--", "sh", "-c", script]));
        let mut browser = Browser::start();
        browser.open("profile.html");
        let (from, to) = (browser.point("#timeline", 0.6), browser.point("#timeline", 0.9));
        browser.evaluate("document.querySelector('#filter-service').focus()");
        browser.drag(from, to, false);
        let options = "[...document.querySelector('#filter-service').options].map((option) => option.text)";
        assert_eq!(browser.evaluate(options), json!(["all", "second · 100%"]));

        browser.press("Escape");
        browser.select("#filter-service", "first");
        browser.click("#compare");
        assert!(
            browser.text("#range").starts_with("Baseline")
                && browser.has_frame("early_leaf")
                && !browser.has_frame("late_leaf")
        );
    });
}

#[test]
fn live_updates_leave_the_focus_and_a_stopped_agent_shows() {
    isolated(|| {
        spin_with_leaf("hot_spot", "spin", &[]);
        // So short a window makes the page renumber its functions often.
        Agent::configure_with(
            "frequency: 199, collection_interval: 200ms",
            &[("viewer", "retention: 1s")],
            "",
        );
        let (mut agent, mut browser) = (Agent::from_file(), Browser::start());
        let _spin = Running::start(&mut command(&["./spin", "600000"]));
        browser.open(&agent.0.viewer_url());
        browser.press("/");
        browser.type_text("hot_spot");
        browser.wait_for("document.querySelector('td.name')?.textContent == 'hot_spot'");
        let mut keeps = |act: &dyn Fn(&mut Browser), state: &str| {
            act(&mut browser);
            browser.evaluate(&format!("window.kept = {state}; window.tree = app.flame.scene.whole.tree; 0"));
            browser.wait_for("tree != app.flame.scene.whole.tree");
            assert_eq!(browser.evaluate(&format!("!!kept && kept == {state}")), true, "{state}");
        };
        keeps(&|browser| browser.press("Enter"), "document.activeElement.id");
        keeps(&|browser| browser.click("tbody tr"), "document.activeElement.id");
        keeps(
            &|browser| _ = browser.evaluate("document.querySelector('#filter-service').focus()"),
            "document.activeElement.options[0]",
        );

        browser.tolerates_failed_requests = true;
        agent.0.signal(Signal::STOP);
        browser.wait_for("document.querySelector('#live').textContent.startsWith('Stale')");
        agent.0.signal(Signal::CONT);
        browser.wait_for("document.querySelector('#live').textContent == 'Live'");
    });
}
