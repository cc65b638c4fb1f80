//! Headless Chromium, driven over its DevTools pipe with real mouse and key events.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::process::{TIMEOUT, command, run, wait_until};

const SHIFT: u32 = 8;

/// Any error on the page, or breach of its content policy, fails the test.
pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<String>,
    last_id: u64,
    /// Every URL that a page has asked for.
    pub requests: Vec<String>,
    /// For a test in which the page is meant to find its server gone.
    pub tolerates_failed_requests: bool,
}

impl Browser {
    /// Downloads go to the current folder.
    pub fn start() -> Self {
        run(&mut command(&["chromium", "--version"]));
        let folder = std::env::current_dir().unwrap();
        // Its sandbox refuses root. It reads commands from descriptor 3, and answers on 4.
        let script = "exec chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
                      --no-first-run --user-data-dir=chromium --remote-debugging-pipe 3<&0 4>&1 >chromium.log 2>&1";
        let mut shell = command(&["sh", "-c", script]);
        shell
            .env("HOME", &folder)
            .env("TMPDIR", &folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = shell.spawn().unwrap();
        let (answers, (sender, messages)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            answers
                .split(0)
                .map_while(|text| serde_json::from_slice(&text.ok()?).ok())
                .try_for_each(|message| sender.send(message))
        });

        let mut browser = Self {
            process,
            messages,
            session: None,
            last_id: 0,
            requests: Vec::new(),
            tolerates_failed_requests: false,
        };
        browser.call("Browser.setDownloadBehavior", json!({ "behavior": "allow", "downloadPath": folder }));
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attached =
            browser.call("Target.attachToTarget", json!({ "targetId": target["targetId"], "flatten": true }));
        browser.session = attached["sessionId"].as_str().map(String::from);
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        let screen = json!({ "width": 1440, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser
    }

    /// A method of the DevTools protocol.
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        let answer = self.try_call(method, parameters);
        assert!(
            answer["error"].is_null() && answer["result"]["exceptionDetails"].is_null(),
            "{method}: {answer}"
        );
        answer["result"].clone()
    }

    fn try_call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({ "id": self.last_id, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            request["sessionId"] = json!(session);
        }
        self.process.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let message = self.messages.recv_timeout(TIMEOUT).unwrap_or_else(|error| {
                panic!("{method}: {error}\n{}", std::fs::read_to_string("chromium.log").unwrap_or_default())
            });
            let (details, entry) = (&message["params"], &message["params"]["entry"]);
            match message["method"].as_str() {
                None if message["id"] == self.last_id => return message,
                Some("Network.requestWillBeSent") => {
                    self.requests.extend(details["request"]["url"].as_str().map(String::from))
                }
                Some("Log.entryAdded") if entry["source"] == "network" && self.tolerates_failed_requests => {}
                Some("Log.entryAdded") => assert!(entry["level"] != "error", "the page logged {entry}"),
                Some("Runtime.exceptionThrown") => panic!("the page threw {details}"),
                _ => {}
            }
        }
    }

    /// Loads a URL afresh, or a file of the current folder, and waits until the page's script has run.
    pub fn open(&mut self, address: &str) {
        let folder = std::env::current_dir().unwrap();
        let url = if address.contains("://") {
            address.into()
        } else {
            format!("file://{}/{address}", folder.display())
        };
        self.call("Page.navigate", json!({ "url": "about:blank" }));
        self.wait_for("location.href == 'about:blank'");
        self.call("Page.navigate", json!({ "url": url }));
        self.wait_for("typeof app == 'object' && !document.body.ariaBusy");
    }

    /// The value of a JavaScript expression, awaited.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let parameters = json!({ "expression": expression, "returnByValue": true, "awaitPromise": true });
        self.call("Runtime.evaluate", parameters)["result"]["value"].take()
    }

    pub fn wait_for(&mut self, condition: &str) {
        // A page that is being replaced answers with an error.
        let parameters = json!({ "expression": format!("!!({condition})") });
        wait_until(condition, || {
            self.try_call("Runtime.evaluate", parameters.clone())["result"]["result"]["value"] == true
        });
    }

    /// What the elements that are in sight say.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let visible = format!(
            "[...document.querySelectorAll({})].filter((found) => found.checkVisibility())",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&format!("{visible}.map((found) => found.innerText)"))).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// The point that lies this far across an element, at half its height.
    pub fn point(&mut self, selector: &str, across: f64) -> [f64; 2] {
        let script = format!(
            "{{ const found = document.querySelector({}); found.scrollIntoView({{ block: 'nearest' }}); \
             const box = found.getBoundingClientRect(); [box.x + box.width * {across}, box.y + box.height / 2] }}",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    fn mouse(&mut self, kind: &str, [x, y]: [f64; 2], button: &str, modifiers: u32) {
        let event = json!({ "type": kind, "x": x, "y": y, "button": button, "clickCount": 1, "modifiers": modifiers });
        self.call("Input.dispatchMouseEvent", event);
    }

    pub fn hover(&mut self, point: [f64; 2]) {
        self.mouse("mouseMoved", point, "none", 0);
    }

    pub fn drag(&mut self, from: [f64; 2], to: [f64; 2], with_shift: bool) {
        let modifiers = if with_shift { SHIFT } else { 0 };
        self.mouse("mousePressed", from, "left", modifiers);
        if from != to {
            self.mouse("mouseMoved", to, "left", modifiers);
        }
        self.mouse("mouseReleased", to, "left", modifiers);
    }

    pub fn click_at(&mut self, point: [f64; 2]) {
        self.drag(point, point, false);
    }

    pub fn click(&mut self, selector: &str) {
        let point = self.point(selector, 0.5);
        self.click_at(point);
    }

    /// A letter, or a key by its name, such as `Enter`.
    pub fn press(&mut self, key: &str) {
        let text = if key.chars().count() == 1 { key } else { "" };
        self.call("Input.dispatchKeyEvent", json!({ "type": "keyDown", "key": key, "text": text }));
        self.call("Input.dispatchKeyEvent", json!({ "type": "keyUp", "key": key }));
    }

    pub fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// Picks an option of a list, which must offer it.
    pub fn select(&mut self, selector: &str, value: &str) {
        let script = format!(
            "{{ const list = document.querySelector({}); list.value = {}; const isOffered = list.selectedIndex >= 0; \
             list.dispatchEvent(new Event('change')); isOffered }}",
            json!(selector),
            json!(value)
        );
        assert!(self.evaluate(&script) == true, "{selector} does not offer {value}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
    }
}
