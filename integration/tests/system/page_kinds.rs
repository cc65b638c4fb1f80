//! The page shows the kinds of frame that are stored by name, also those that its script has never heard of.

use std::fs;

use stacktap_integration::*;

#[test]
fn a_kind_that_is_stored_by_name_gets_a_label_and_a_colour() {
    isolated(|| {
        let header = r#"{"title":"","startMicros":0,"durationMicros":1,"threads":[],
            "events":[{"name":"cpu","unit":"count","scale":1}],"resources":[{"name":"","attributes":[]}],
            "texts":["","outer","inner"],"kinds":["dotnet","ada"]}"#;
        // A varint of two bytes, and then two places of the kinds 10 and 11, one stack and one sample.
        let length = [header.len() as u8 | 0x80, (header.len() >> 7) as u8];
        let body =
            [&[2, 10, 1, 0, 0, 0, 11, 2, 0, 0, 0][..], &[1, 0, 2, 0, 1], &[1, 0, 0, 0, 0, 0, 3]].concat();
        fs::write("pack", [&length, header.as_bytes(), &body].concat()).unwrap();
        fs::write("any.folded", "main 1").unwrap();
        run(&mut stacktap(&["view", "any.folded", "-o", "page.html"]));
        shell(r#"sed -i "/id=.stacktap-data. data-version/{n;s|.*|$(gzip <pack | base64 -w0)|}" page.html"#);

        let mut browser = Browser::start();
        browser.open("page.html");
        assert_eq!(browser.texts("#legend li"), [".NET", "Ada"]);
        assert!(browser.tooltip_of("inner").contains("Ada"));
        let swatches =
            "new Set([...document.querySelectorAll('#legend li > *')].map((swatch) => swatch.style.cssText))";
        assert_eq!(browser.evaluate(&format!("{swatches}.size")), 2, "the colours differ");
    });
}
