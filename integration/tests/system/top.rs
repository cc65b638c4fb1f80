//! `stacktap top`, on a pseudo-terminal.

use std::fs;

use rustix::process::Signal;
use stacktap_integration::workloads::spin_with_leaf;
use stacktap_integration::*;

const ENTER: &str = "\r";
const LEFT: &str = "\x1b[D";
const DOWN: &str = "\x1b[B";

/// The first word after the shares, of each row of the table.
fn names(screen: &str) -> Vec<&str> {
    let rows = screen.lines().skip(3).take_while(|row| row.contains('%'));
    rows.filter_map(|row| row.rsplit_once('%')?.1.split_whitespace().next()).collect()
}

fn service(name: &str) -> Running {
    spin_with_leaf(&format!("{name}_leaf"), name, &[]);
    Running::start(command(&[&format!("./{name}"), "600000"]).env("OTEL_SERVICE_NAME", name))
}

#[test]
fn keys_lead_from_services_to_functions_to_callers() {
    isolated(|| {
        let long = "n".repeat(150);
        let stacks = format!(
            "cart;[cpu];serve;price 50\ncart;[cpu];audit;price 20\ncart;[cpu];\x1b[2J{long} 5\nmail;[cpu];send 25\n"
        );
        fs::write("shop.folded", stacks).unwrap();
        assert!(refusal(&mut stacktap(&["top", "shop.folded"])).contains("needs a terminal"));
        let mut top = Terminal::start("top shop.folded");
        top.wait_for("the services", |screen| names(screen) == ["cart", "mail"]);
        for (keys, title, expected) in [
            (format!("{DOWN}{ENTER}"), "functions of mail", &["send"][..]),
            (format!("{LEFT}k{ENTER}/PRI"), "/PRI", &["price"]),
            (format!("{ENTER}{ENTER}"), "callers of price", &["serve", "audit"]),
            ("a/absent".into(), "Nothing matches", &[]),
        ] {
            top.0.write(&keys);
            top.wait_for(title, |screen| screen.contains(title) && names(screen) == expected);
        }
        top.0.write(&format!("{}nnn", "\x7f".repeat(6)));
        top.wait_for("the whole name", |screen| {
            screen.replace(['\n', ' '], "").contains(&format!("[2J{long}"))
        });
        top.0.write("\x03");
        top.finish();
    });
}

#[test]
fn it_follows_an_agent_pauses_and_tells_when_it_is_stale() {
    isolated(|| {
        Agent::configure_with("frequency: 199, collection_interval: 200ms", &[("viewer", "")], "");
        let mut agent = Agent::from_file();
        let _cart = service("cart");
        let mut remote = Terminal::start(&format!("top '{}'", agent.0.viewer_url()));
        remote.wait_for("cart", |screen| names(screen).contains(&"cart") && screen.contains(" live "));
        let mut local = Terminal::start("top");
        local.wait_for("cart", |screen| names(screen).contains(&"cart"));
        local.0.write("p");
        let paused = local.wait_for_text("paused");

        let _mail = service("mail");
        remote.wait_for("mail", |screen| names(screen).contains(&"mail"));
        assert_eq!(local.screen().lines().nth(1), paused.lines().nth(1));
        local.0.write("p");
        local.wait_for("mail", |screen| names(screen).contains(&"mail"));

        let mut past = Terminal::start("top --from 10m --to now");
        past.wait_for("cart", |screen| names(screen).contains(&"cart") && screen.contains(" saved "));
        let mut recent = Terminal::start("top --from 10m");
        recent.wait_for_text(" live ");

        agent.0.signal(Signal::KILL);
        for mut top in [local, remote, recent] {
            assert!(names(&top.wait_for_text(" stale ")).contains(&"cart"));
            top.0.write("q");
            top.finish();
        }
    });
}

#[test]
fn without_an_agent_it_samples_by_itself() {
    isolated(|| {
        let _services = ["cart", "mail"].map(service);
        let mut top = Terminal::start("top --where service.name=cart");
        top.wait_for("cart", |screen| names(screen) == ["cart"]);
        top.0.write(ENTER);
        top.wait_for("its functions", |screen| names(screen).contains(&"cart_leaf"));
        top.0.write("q");
        top.finish();
    });
}
