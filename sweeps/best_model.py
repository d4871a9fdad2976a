"""The best labels for a graph: a portfolio that suits its size and this machine, then a mixture."""

from tagray import Study

study = Study(name="best_model", portfolio_minutes=20, ensemble=True)

if __name__ == "__main__":
    study.main()
