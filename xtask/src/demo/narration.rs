pub fn say(step: &str) {
    eprintln!("\n# {step}");
}
