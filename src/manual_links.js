// In rustdoc, a link to another page of the manual must lead to that page's module. Other files of the repository are not there.
for (const element of document.querySelectorAll(".docblock a[href], .docblock img")) {
    const target = element.getAttribute("href") ?? element.getAttribute("src");
    const page = target.match(/^([a-z-]+)\.md(#.*)?$/);
    if (page) {
        element.href = `../${page[1].replaceAll("-", "_")}/index.html${page[2] ?? ""}`;
    } else if (!/^(#|https?:)/.test(target)) {
        element.replaceWith(...element.childNodes);
    }
}
